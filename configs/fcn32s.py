# FCN-32s with VGG-16 on Pascal VOC 2012 in data/VOCdevkit, trained on full images.
_base_ = [
    "_base_/models/fcn_vgg16.py",
    "_base_/datasets/voc_segmentation.py",
    "_base_/schedules/fcn.py",
    "_base_/default_runtime.py",
]
