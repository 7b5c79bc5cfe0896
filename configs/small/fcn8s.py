# FCN-8s with ResNet-18 on 480-pixel images, for fine-tuning on a laptop.
_base_ = [
    "../_base_/models/fcn_vgg16.py",
    "../_base_/datasets/voc_segmentation.py",
    "../_base_/schedules/adamw_cosine.py",
    "../_base_/default_runtime.py",
]

model = dict(
    backbone=dict(
        type="ResNet",
        depth=18,
        out_indices=(1, 2, 3),
        frozen_stages=1,
        norm_eval=False,
        init_cfg=dict(checkpoint="hf://timm/resnet18.tv_in1k"),
    ),
    seg_head=dict(stride=8, balance=0.25),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadSegMap"),
    dict(type="Resize", scale=(480, 480), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(480, 480), keep_ratio=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=8, val_interval=8)
optim_wrapper = dict(
    optimizer=dict(lr=4e-4),
    paramwise_cfg=dict(
        bias_lr_mult=1.0,
        bias_decay_mult=0.0,
        dcn_offset_lr_mult=0.25,
        custom_keys=dict(scores=dict(lr_mult=10.0), upsamplers=dict(decay_mult=0.0)),
    ),
)
