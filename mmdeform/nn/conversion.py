"""Make the convolutions of an existing network deformable, without changing its output."""

import math
from collections.abc import Sequence
from typing import cast

from torch import nn

from .aggregation import ConvWithDCN, DCNv3, DCNv4
from .convolution import DeformConv, StandardizedDeformConv
from .layer_patterns import match_layer_names

# Supported convolutions, as "package.Class", so that these packages need not be installed.
_STANDARD_CONVS = {"torch.Conv2d", "mmcv.Conv2d", "mmdeform.SparseBackwardConv"}
_SAME_PADDING_CONVS = {"timm.Conv2dSame", "timm.Conv2dSameExport", "mmcv.Conv2dAdaptivePadding"}
_STANDARDIZED_CONVS = {
    "timm.StdConv2d",
    "timm.StdConv2dSame",
    "timm.ScaledStdConv2d",
    "timm.ScaledStdConv2dSame",
}
_BRANCH_TYPES: dict[str, type[DCNv3 | DCNv4]] = dict(DCNv3=DCNv3, DCNv4=DCNv4)
_CHANNELS_PER_GROUP = 16  # As in InternImage.


def make_deformable[Network: nn.Module](
    module: Network,
    layers: str | Sequence[str] = "",
    modulated: bool = False,
    deform_groups: int | None = None,
    kind: str = "DeformConv",
    pointwise_offsets: bool | None = None,
) -> Network:
    """Replace convolutions of `module` with deformable layers that share their weights, in place.

    Args:
        layers: names from `module.named_modules()`, with `*` as a wildcard. A name selects every
            convolution larger than 1×1 inside that submodule; the default is the whole `module`.
            A 1×1 convolution is converted only if its exact name is given.
        kind: "DeformConv" replaces each convolution. "DCNv3" and "DCNv4" keep the convolution,
            and add a layer of that type as a residual branch.
        modulated, deform_groups, pointwise_offsets: see `DeformConv`.

    Returns:
        `module`, or its replacement if `module` itself is a convolution.
    """
    if kind not in ("DeformConv", *_BRANCH_TYPES):
        raise ValueError(f"kind must be 'DeformConv', 'DCNv3' or 'DCNv4', got {kind!r}")
    if kind in _BRANCH_TYPES and (modulated or pointwise_offsets is not None):
        raise ValueError(
            f"modulated={modulated} and pointwise_offsets={pointwise_offsets} apply only to "
            f"kind='DeformConv', got kind={kind!r}"
        )
    replacements: dict[nn.Module, nn.Module] = {}
    for pattern in [layers] if isinstance(layers, str) else layers:
        if not isinstance(pattern, str):
            raise TypeError(
                f"layers must be names from named_modules(), got {type(pattern).__name__}"
            )
        for name, conv in _select_convolutions(module, pattern).items():
            _validate_convolution(name, conv, kind)
            layer: DeformConv | ConvWithDCN
            if kind in _BRANCH_TYPES:
                groups = conv.out_channels // math.gcd(conv.out_channels, _CHANNELS_PER_GROUP)
                layer = ConvWithDCN(conv, _BRANCH_TYPES[kind], deform_groups or groups)
                layer.to(conv.weight)
            else:
                layer = _create_deform_conv(conv, deform_groups or 1, modulated, pointwise_offsets)
            layer.requires_grad_(conv.weight.requires_grad).train(conv.training)
            for parameter_name, parameter in conv.named_parameters(recurse=False):
                setattr(layer, parameter_name, parameter)
            _share_hooks(conv, layer)
            replacements[conv] = layer
    if module in replacements:
        return cast(Network, replacements[module])
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if child in replacements:
            module.set_submodule(name, replacements[child])
    return module


def _share_hooks(source: nn.Module, target: nn.Module) -> None:
    """Share the forward and backward hooks of `source` with `target`. Hook handles stay valid."""
    for name, value in vars(source).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_")) and "hook" in name:
            setattr(target, name, value)


def _select_convolutions(module: nn.Module, pattern: str) -> dict[str, nn.Conv2d]:
    """Return the convolutions that `pattern` selects, excluding parts of deformable layers."""
    convs = {
        name: conv
        for name, conv in module.named_modules(remove_duplicate=False)
        if isinstance(conv, nn.Conv2d)
        and not isinstance(conv, ConvWithDCN)
        and not name.endswith(("conv_offset", "dcn.dw_conv.0"))
    }
    if pattern in convs:
        return {pattern: convs[pattern]}
    candidates = [name for name, conv in convs.items() if conv.kernel_size != (1, 1)]
    names = match_layer_names(candidates, pattern)
    if not names:
        raise ValueError(
            f"layers={pattern!r} selects no non-deformable convolution larger than 1×1 in "
            f"{type(module).__name__}. Available layers: {', '.join(candidates) or 'none'}"
        )
    return {name: convs[name] for name in names}


def _get_type_name(conv: nn.Conv2d) -> str:
    return f"{type(conv).__module__.partition('.')[0]}.{type(conv).__name__}"


def _validate_convolution(name: str, conv: nn.Conv2d, kind: str) -> None:
    supported = _STANDARD_CONVS
    if kind == "DeformConv":
        supported = supported | _SAME_PADDING_CONVS | _STANDARDIZED_CONVS
    if _get_type_name(conv) not in supported or not isinstance(conv.weight, nn.Parameter):
        raise ValueError(
            f"cannot convert layer {name!r} of type {_get_type_name(conv)} to kind={kind!r}. "
            f"Supported types, without weight parametrization: {', '.join(sorted(supported))}"
        )


def _create_deform_conv(
    conv: nn.Conv2d, deform_groups: int, modulated: bool, pointwise_offsets: bool | None
) -> DeformConv:
    """Return a `DeformConv` with the geometry of `conv`, and its filters on the meta device."""
    type_name = _get_type_name(conv)
    same_padding = type_name in _SAME_PADDING_CONVS or getattr(conv, "same_pad", False)
    layer_type = StandardizedDeformConv if type_name in _STANDARDIZED_CONVS else DeformConv
    layer = layer_type(
        conv.in_channels,
        conv.out_channels,
        conv.kernel_size,
        conv.stride,
        "same" if same_padding else conv.padding,
        conv.dilation,
        conv.groups,
        False,
        deform_groups,
        modulated,
        padding_mode=conv.padding_mode,
        pointwise_offsets=pointwise_offsets,
        device="meta",  # Initializing real filters would advance the random number generator.
        dtype=conv.weight.dtype,
    )
    layer.conv_offset.to_empty(device=conv.weight.device).reset_parameters()
    if modulated:
        layer.mask_scale = conv.weight.new_full((), 2)
    if isinstance(layer, StandardizedDeformConv):
        layer.register_parameter("gain", None)
        layer.eps, layer.scale = cast(float, conv.eps), getattr(conv, "scale", 1.0)
    return layer
