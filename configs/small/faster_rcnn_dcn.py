# Deformable Faster R-CNN with ResNet-18 on small images, for fine-tuning on a laptop.
_base_ = ["faster_rcnn.py", "../_base_/deformable.py"]

model = dict(
    backbone=_base_.deformable_r18,
    roi_head=dict(bbox_roi_extractor=dict(type="DeformRoIExtractor")),
)
# This layer has 4,704 inputs. Under Adam, the head's learning rate moves its bins out of bounds.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(offset_fc=dict(lr_mult=0.3))))
