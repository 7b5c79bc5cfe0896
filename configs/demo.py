# A tiny Deformable R-FCN, trained from scratch on synthetic shapes. Nothing is downloaded.
_base_ = [
    "_base_/models/rfcn_r50.py",
    "_base_/datasets/shapes.py",
    "_base_/schedules/adamw_cosine.py",
    "_base_/default_runtime.py",
    "_base_/deformable.py",
]

# The RPN also reads the deformable feature map, and has few anchors. A location's receptive field
# must therefore cover its object to propose a box, which makes the sampling points follow objects.
model = dict(
    backbone=dict(
        _base_.deformable_r18,
        deform=dict(_base_.deformable_r18.deform, deform_groups=1),
        depth=18,
        base_channels=16,
        strides=(1, 2, 1, 1),  # Stride 8, for objects from 20 pixels across.
        dilations=(1, 1, 1, 1),
        out_indices=(3,),
        frozen_stages=-1,
        norm_cfg=dict(requires_grad=True),
        norm_eval=False,
        init_cfg=None,
    ),
    neck=dict(
        in_channels=128, out_channels=64, gain=1, init_cfg=dict(type="Kaiming", layer="Conv2d")
    ),
    rpn_head=dict(
        in_channels=64,
        feat_channels=64,
        gain=1,
        anchor_generator=dict(scales=[3, 6], ratios=[1.0], strides=[8]),
        loss_bbox=dict(_delete_=True, type="L1Loss", loss_weight=4.0),
    ),
    roi_head=dict(
        bbox_head=dict(
            in_channels=64,
            num_classes=3,
            roi_feat_size=3,
            featmap_stride=8,
            sampling_ratio=2,
            hard_examples=32,
            deformable=True,
            gamma=0.03,
        )
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.5), sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=300, max_per_img=64),
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=64)),
)

train_cfg = dict(max_epochs=3)
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(dcn_offset_lr_mult=0.1))
auto_scale_lr = dict(base_batch_size=8)
custom_hooks = [*_base_.custom_hooks, dict(type="PictureHook", limit=12)]
