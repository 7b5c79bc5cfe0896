# Deformable R-FCN on Pascal VOC.
_base_ = ["rfcn_voc.py", "_base_/deformable.py"]

model = dict(backbone=_base_.deformable_conv5, roi_head=dict(bbox_head=dict(deformable=True)))
