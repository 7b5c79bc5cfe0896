# Faster R-CNN with ResNet-18 on small images: the small R-FCN's recipe with another RoI head.
_base_ = "rfcn.py"

model = dict(
    type="FasterRCNN",
    roi_head=dict(
        _delete_=True,
        type="RefiningRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0),
            out_channels=96,
            featmap_strides=[8],
        ),
        bbox_head=dict(
            type="IoUAware2FCBBoxHead",
            in_channels=96,
            fc_out_channels=256,
            num_classes=80,
            reg_decoded_bbox=True,
            loss_bbox=dict(type="GIoULoss", loss_weight=8.0),
        ),
    ),
    train_cfg=dict(rcnn=dict(sampler=dict(num=192, pos_fraction=0.33))),
)
fit_to_data = dict(backbone_lr=None)
# The new layers have higher learning rates than the pretrained backbone.
optim_wrapper = dict(
    optimizer=dict(lr=1.2e-4),
    paramwise_cfg=dict(
        dcn_offset_lr_mult=2.0,
        custom_keys=dict(
            neck=dict(lr_mult=5.0), rpn_head=dict(lr_mult=7.5), roi_head=dict(lr_mult=7.5)
        ),
    ),
)
