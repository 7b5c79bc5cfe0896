# Deformable R-FCN with ResNet-18 on small images, for fine-tuning on a laptop.
_base_ = ["rfcn.py", "../_base_/deformable.py"]

# With the paper's gamma of 0.1 and the head's learning rate, Adam moves the bins out of bounds.
model = dict(
    backbone=_base_.deformable_r18, roi_head=dict(bbox_head=dict(deformable=True, gamma=0.03))
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"_pool.conv_offset": dict(lr_mult=2.8)}))
