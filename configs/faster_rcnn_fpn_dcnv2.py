# mmdet's Faster R-CNN with FPN, with DCNv2 in conv3 to conv5, with mmdeform's dataset and metric.
_base_ = [
    "mmdet::_base_/models/faster-rcnn_r50_fpn.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "_base_/datasets/coco.py",
    "_base_/default_runtime.py",
    "_base_/deformable.py",
]

model = dict(
    backbone=dict(
        type="Deformable",
        base_type="ResNet",
        deform=dict(layers=["layer2", "layer3", "layer4"], modulated=True),
        init_cfg=dict(type="PretrainedBackbone", checkpoint="hf://timm/resnet50.tv_in1k"),
    )
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(1333, 800), keep_ratio=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(paramwise_cfg=dict(dcn_offset_lr_mult=0.1))
auto_scale_lr = dict(enable=True)  # mmdet's learning rate of 0.02 is for 16 images per step.
# mmdet's 1x schedule, as fractions of the training length.
fractional = dict(type="ShareOfRun", by_epoch=False)
param_scheduler = [
    dict(fractional, base_type="LinearLR", start_factor=0.001, stop=0.1, max_steps=500),
    dict(fractional, base_type="MultiStepLR", milestones=[8 / 12, 11 / 12]),
]
