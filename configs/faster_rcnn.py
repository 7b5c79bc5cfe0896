# Faster R-CNN with ResNet-50 on COCO, with the training recipe of Deformable ConvNets.
_base_ = [
    "_base_/models/faster_rcnn_r50.py",
    "_base_/datasets/coco.py",
    "_base_/schedules/deformable_convnets.py",
    "_base_/default_runtime.py",
]
