# R-FCN with ResNet-18 on small images, for fine-tuning on a laptop.
# At this size the paper's stride 16 misses small objects, and its dilated conv5 doubles the cost.
# So a small FPN merges conv3 to conv5 instead, and the score maps have stride 8.
_base_ = [
    "../_base_/models/rfcn_r50.py",
    "../_base_/datasets/small_images.py",
    "../_base_/schedules/adamw_cosine.py",
    "../_base_/default_runtime.py",
]

model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(
        depth=18,
        strides=(1, 2, 2, 2),
        dilations=(1, 1, 1, 1),
        out_indices=(1, 2, 3),
        norm_cfg=dict(requires_grad=True),
        init_cfg=dict(checkpoint="hf://timm/resnet18.tv_in1k"),
    ),
    neck=dict(type="FPN", in_channels=[128, 256, 512], out_channels=96, num_outs=5),
    rpn_head=dict(
        type="RPNHead",
        in_channels=96,
        feat_channels=64,
        # Anchor sizes range from 16 to 576 pixels, with aspect ratios up to 4:1.
        anchor_generator=dict(
            scales=[2, 3, 4.5], ratios=[0.25, 0.5, 1.0, 2.0, 4.0], strides=[8, 16, 32, 64, 128]
        ),
        loss_bbox=dict(_delete_=True, type="L1Loss", loss_weight=3.0),
    ),
    roi_head=dict(
        bbox_head=dict(
            in_channels=96,
            roi_feat_size=5,
            featmap_stride=8,
            sampling_ratio=0,
            hard_examples=96,
            iou_aware=True,
            reg_decoded_bbox=True,
            loss_bbox=dict(_delete_=True, type="GIoULoss", loss_weight=4.0),
        )
    ),
    train_cfg=dict(rpn=dict(assigner=dict(pos_iou_thr=0.6)), rpn_proposal=dict(nms_pre=300)),
    test_cfg=dict(
        rpn=dict(nms_pre=600), rcnn=dict(refine_proposals=True, nms=dict(type="soft_nms"))
    ),
)

fit_to_data = dict(backbone_lr=True)
train_cfg = dict(max_epochs=9, val_interval=9)
optim_wrapper = dict(
    optimizer=dict(lr=2.5e-4, betas=(0.9, 0.97)),
    paramwise_cfg=dict(
        dcn_offset_lr_mult=1.0,
        custom_keys=dict(
            neck=dict(lr_mult=3.0), rpn_head=dict(lr_mult=4.0), roi_head=dict(lr_mult=6.4)
        ),
    ),
)
