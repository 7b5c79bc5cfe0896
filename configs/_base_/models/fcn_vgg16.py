# FCN-32s (Long, Shelhamer and Darrell 2015) with VGG-16.
model = dict(
    type="FCN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
    ),
    backbone=dict(
        type="FCNVGG16",
        init_cfg=dict(type="PretrainedBackbone", checkpoint="hf://timm/vgg16.tv_in1k"),
    ),
    seg_head=dict(type="FCNSegHead", num_classes=21, stride=32),
)
