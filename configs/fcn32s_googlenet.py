# FCN-32s with GoogLeNet, from torchvision's ImageNet weights.
_base_ = "fcn32s.py"

model = dict(
    backbone=dict(
        type="FCNGoogLeNet",
        init_cfg=dict(checkpoint="https://download.pytorch.org/models/googlenet-1378be20.pth"),
    )
)
