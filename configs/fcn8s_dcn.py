# FCN-8s with ResNet-50 and a deformable conv5, on Pascal VOC 2012.
_base_ = ["fcn8s.py", "_base_/deformable.py"]

model = dict(
    backbone=dict(
        type="Deformable",
        base_type="ResNet",
        deform=dict(layers=["layer4"]),
        depth=50,
        out_indices=(1, 2, 3),
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(checkpoint="hf://timm/resnet50.tv_in1k"),
    )
)
optim_wrapper = dict(optimizer=dict(lr=5e-4), paramwise_cfg=dict(dcn_offset_lr_mult=1.0))
