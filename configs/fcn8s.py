# FCN-8s. To train in stages, as the paper does: --cfg-options load_from=A_16S_CHECKPOINT
_base_ = "fcn32s.py"

model = dict(seg_head=dict(stride=8))
