"""Convert non-deformable weights for mmcv's deformable layers, so that the output is unchanged.

mmcv's masks start at sigmoid(0) = 0.5, so the weights that follow a new mask are doubled.
mmdeform's layers do this conversion when they load a state dict.
"""

import torch
from mmcv import ops
from mmdet.models.roi_heads import ConvFCBBoxHead, FCNMaskHead
from torch import Tensor, nn


def add_zero_offsets(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Add zero offset weights to `state` for each mmcv layer of `model` that has no such entry."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, (ops.DeformConv2dPack, ops.ModulatedDeformConv2dPack)):
            _convert_convolution(name, layer, state)
        elif isinstance(layer, (ops.DeformRoIPoolPack, ops.ModulatedDeformRoIPoolPack)):
            _convert_pooling(model, name, layer, state)


def _convert_convolution(name: str, layer: nn.Module, state: dict[str, Tensor]) -> None:
    if f"{name}.weight" not in state or f"{name}.conv_offset.weight" in state:
        return
    for key, value in layer.get_submodule("conv_offset").named_parameters(f"{name}.conv_offset"):
        state[key] = torch.zeros_like(value)
    if isinstance(layer, ops.ModulatedDeformConv2dPack):
        state[f"{name}.weight"] = 2 * state[f"{name}.weight"]


def _convert_pooling(
    model: nn.Module, name: str, layer: nn.Module, state: dict[str, Tensor]
) -> None:
    if any(key.startswith(f"{name}.") for key in state):
        return
    extractor_name, _, level = name.partition(".roi_layers.")
    if isinstance(layer, ops.ModulatedDeformRoIPoolPack):
        key = _find_input_weight(model, extractor_name.replace("_roi_extractor", "_head"))
        if key is None or key not in state:
            return  # The loader reports the weights of `layer` as missing.
        if level == "0":  # All levels share the head.
            state[key] = 2 * state[key]
    state.update(layer.state_dict(prefix=f"{name}."))
    for predictor_name, predictor in layer.named_children():
        index = max(i for i, each in enumerate(predictor.children()) if isinstance(each, nn.Linear))
        for parameter_name in ("weight", "bias"):
            key = f"{name}.{predictor_name}.{index}.{parameter_name}"
            state[key] = torch.zeros_like(state[key])


def _find_input_weight(model: nn.Module, head_name: str) -> str | None:
    """Return the key of the first weight of the head `head_name`, or None if it is unknown."""
    modules = dict(model.named_modules())
    if not isinstance(modules.get(head_name), (ConvFCBBoxHead, FCNMaskHead)):
        return None
    if "roi_head.shared_head" in modules:  # The shared head receives the pooled features first.
        return None
    names = (f"{head_name}.{n}" for n in ("convs.0.conv", "shared_convs.0.conv", "shared_fcs.0"))
    return next((f"{name}.weight" for name in names if name in modules), None)
