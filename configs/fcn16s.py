# FCN-16s. To train in stages, as the paper does: --cfg-options load_from=A_32S_CHECKPOINT
_base_ = "fcn32s.py"

model = dict(seg_head=dict(stride=16))
