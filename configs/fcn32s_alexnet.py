# FCN-32s with AlexNet, from torchvision's ImageNet weights.
_base_ = "fcn32s.py"

model = dict(
    backbone=dict(
        type="FCNAlexNet",
        init_cfg=dict(checkpoint="https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"),
    )
)
