# R-FCN on Pascal VOC, with the authors' VOC recipe: 14 epochs on 4 GPUs.
_base_ = [
    "_base_/models/rfcn_r50.py",
    "_base_/datasets/voc.py",
    "_base_/schedules/deformable_convnets.py",
    "_base_/default_runtime.py",
]

model = dict(
    rpn_head=dict(anchor_generator=dict(scales=[8, 16, 32])),
    roi_head=dict(bbox_head=dict(num_classes=20)),
    test_cfg=dict(rcnn=dict(max_per_img=300)),
)

train_cfg = dict(max_epochs=14)
optim_wrapper = dict(
    optimizer=dict(weight_decay=5e-4 / 4),
    paramwise_cfg=dict(custom_keys=dict(neck=dict(lr_mult=3.0))),
)
param_scheduler = [
    _base_.warm_up,
    dict(type="ShareOfRun", by_epoch=False, base_type="MultiStepLR", milestones=[9.66 / 14]),
]
