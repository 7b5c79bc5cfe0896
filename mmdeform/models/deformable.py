"""Register the layers of `mmdeform.nn`, and the config types that insert them into a model."""

import functools

from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from mmdet.utils import ConfigType, OptMultiConfig
from torch import nn

from ..nn import DCNv3, DCNv4, DeformConv, DeformRoIPool, make_deformable
from ..nn.aggregation import ConvWithDCN

for _layer_type in (DeformConv, DCNv3, DCNv4):
    MODELS.register_module(module=_layer_type)


@MODELS.register_module(name="Deformable")
def build_deformable(base_type: str, deform: ConfigType, **kwargs: object) -> nn.Module:
    """Build `base_type` from `kwargs`, and return `make_deformable(module, **deform)`."""
    module = make_deformable(MODELS.build(dict(type=base_type, **kwargs)), **deform)
    # The `init_weights` of some modules reinitializes every `nn.Conv2d`, including `conv_offset`.
    module.init_weights = functools.partial(_init_weights_and_zero_offsets, module)
    return module


def _init_weights_and_zero_offsets(module: nn.Module) -> None:
    if init_weights := getattr(type(module), "init_weights", None):
        init_weights(module)
    for layer in module.modules():
        if isinstance(layer, DeformConv):
            layer.init_weights()
        elif isinstance(layer, ConvWithDCN):
            layer.reset_dcn_branch()


@MODELS.register_module()
class DeformRoIExtractor(SingleRoIExtractor):
    """mmdet's `SingleRoIExtractor` with a `DeformRoIPool` on each level.

    `roi_layer` supplies `output_size` and `sampling_ratio`, so it can remain a RoIAlign config.
    `kwargs` are passed to `DeformRoIPool`.
    """

    def __init__(
        self,
        roi_layer: ConfigType,
        out_channels: int,
        featmap_strides: list[int],
        finest_scale: int = 56,
        init_cfg: OptMultiConfig = None,
        **kwargs: object,
    ) -> None:
        layer = {**roi_layer, **kwargs, "type": DeformRoIPool, "channels": out_channels}
        super().__init__(layer, out_channels, featmap_strides, finest_scale, init_cfg)
