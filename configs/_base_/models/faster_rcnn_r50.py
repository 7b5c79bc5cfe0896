# Faster R-CNN with ResNet-50, as in the Deformable ConvNets paper.
_base_ = "conv4_detector.py"

model = dict(
    type="FasterRCNN",
    neck=dict(type="Conv5Neck", in_channels=2048, out_channels=256),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=4),
            out_channels=256,
            featmap_strides=[16],
        ),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=256,
            fc_out_channels=1024,
            roi_feat_size=7,
            num_classes=80,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="SmoothL1Loss", beta=1.0),
        ),
    ),
    train_cfg=dict(
        rcnn=dict(
            assigner=dict(neg_iou_thr=(0.1, 0.5)),
            sampler=dict(type="RandomSampler", num=128, pos_fraction=0.25),
        )
    ),
)
