# R-FCN (Dai et al. 2016) with ResNet-50.
_base_ = "conv4_detector.py"

model = dict(
    type="RFCN",
    neck=dict(type="Conv5Neck", in_channels=2048, out_channels=1024),
    roi_head=dict(
        type="RFCNRoIHead",
        bbox_head=dict(
            type="RFCNHead",
            in_channels=1024,
            num_classes=80,
            roi_feat_size=7,
            featmap_stride=16,
            sampling_ratio=4,
            hard_examples=128,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="SmoothL1Loss", beta=1.0),
        ),
    ),
    # The sampler keeps every proposal and ground-truth box, and the head mines hard examples.
    train_cfg=dict(rcnn=dict(sampler=dict(type="RandomSampler", num=100_000, pos_fraction=1.0))),
)
