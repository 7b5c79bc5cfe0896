# Deformable R-FCN with ResNet-50 on COCO: deformable conv5, and learned bin offsets.
_base_ = ["rfcn.py", "_base_/deformable.py"]

model = dict(backbone=_base_.deformable_conv5, roi_head=dict(bbox_head=dict(deformable=True)))
