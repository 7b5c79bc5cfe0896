# Deformable Faster R-CNN with ResNet-50 on COCO: deformable conv5 and deformable RoI pooling.
_base_ = ["faster_rcnn.py", "_base_/deformable.py"]

model = dict(
    backbone=_base_.deformable_conv5,
    roi_head=dict(bbox_roi_extractor=dict(type="DeformRoIExtractor", offset_layers=1)),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(offset_fc=dict(lr_mult=0.01))))
