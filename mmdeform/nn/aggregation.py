"""The DCNv3 and DCNv4 layers, with their authors' arguments and parameter names."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..ops import deform_aggregate
from .common import FactoryKwargs, StateDict, create_projection, format_attributes, reset_projection
from .convolution import align_to_window_centers
from .offset_predictors import OffsetLinear, zero_offset_predictors

_ACTIVATIONS = dict(GELU=nn.GELU, ReLU=nn.ReLU, SiLU=nn.SiLU)


def _split_groups(tensor: Tensor, groups: int) -> Tensor:
    """Split the last axis of `tensor` into `groups` groups.

    This uses `reshape`, because the TorchScript exporter freezes the sizes after `unflatten`.
    """
    return tensor.reshape(*tensor.shape[:3], groups, tensor.shape[3] // groups)


def insert_center_tap(offset: Tensor, mask: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return `offset` and `mask` with a zero-weight center tap inserted into each of `groups`."""
    padded = []
    for tensor, values_per_tap in ((offset, 2), (mask, 1)):
        before, after = _split_groups(tensor, groups).chunk(2, 4)
        center = before.new_zeros(*before.shape[:4], values_per_tap)
        padded.append(torch.cat([before, center, after], 4).flatten(3))
    return padded[0], padded[1]


def split_offset_mask(offset_mask: Tensor, groups: int, tap_count: int) -> tuple[Tensor, Tensor]:
    """Split DCNv4's `offset_mask` into the offset and the mask.

    Each of the `groups` groups has `2·tap_count` offsets followed by `tap_count` weights.
    """
    by_group = _split_groups(offset_mask[..., : 3 * groups * tap_count], groups)
    offset, mask = by_group.split([2 * tap_count, tap_count], 4)
    return offset.flatten(3), mask.flatten(3)


class Aggregation(nn.Module):
    """A module that calls `deform_aggregate` on an NCHW input, so that hooks can observe it."""

    def __init__(
        self,
        kernel_size: int,
        stride: int,
        padding: int,
        dilation: int,
        groups: int,
        offset_scale: float,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = (kernel_size, kernel_size), (stride, stride)
        self.padding, self.dilation = (padding, padding), (dilation, dilation)
        self.deform_groups, self.offset_scale = groups, offset_scale

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.offset_scale
        output = deform_aggregate(input.permute(0, 2, 3, 1), offset, mask, *geometry)
        return output.permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return format_attributes(self, "kernel_size stride padding dilation offset_scale")


class _AggregationLayer(nn.Module):
    """The base class of DCNv3 and DCNv4, with argument validation and the center feature gate."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        group: int,
        offset_scale: float,
        dilation: int,
        stride: int,
        pad: int | None,
        center_feature_scale: bool,
        remove_center: bool,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        super().__init__()
        _validate_odd_size("kernel_size", kernel_size)
        if group < 1 or channels % group:
            raise ValueError(f"group={group} must be positive and divide channels={channels}")
        self.channels, self.group = channels, group
        self.center_feature_scale, self.remove_center = center_feature_scale, remove_center
        self.tap_count = kernel_size**2 - bool(remove_center)
        pad = dilation * (kernel_size // 2) if pad is None else pad
        self.aggregation = Aggregation(kernel_size, stride, pad, dilation, group, offset_scale)
        if center_feature_scale:
            weight, bias = torch.zeros(group, channels, **factory), torch.zeros(group, **factory)
            self.center_feature_scale_proj_weight = nn.Parameter(weight)
            self.center_feature_scale_proj_bias = nn.Parameter(bias)

    def reset_parameters(self) -> None:
        """Zero the offset predictors and the center feature gate, and reset the projections."""
        zero_offset_predictors(self)
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)
        for name, layer in self.named_children():
            if name.endswith("_proj") and isinstance(layer, nn.Linear):
                reset_projection(layer)

    _reset_parameters = reset_parameters  # InternImage and FlashInternImage call this name.

    def _validate_input(self, input: Tensor) -> None:
        if input.dim() != 4 or input.shape[3] != self.channels:
            raise ValueError(
                f"{type(self).__name__} expects a channels-last input "
                f"[batch, height, width, {self.channels}], got {list(input.shape)}"
            )

    def _select_window_centers(self, features: Tensor) -> Tensor:
        """Return the channels-last `features` at the center of each output position's window."""
        layer, channels_first = self.aggregation, features.permute(0, 3, 1, 2)
        geometry = layer.kernel_size, layer.padding, layer.dilation
        centers = align_to_window_centers(channels_first, *geometry).permute(0, 2, 3, 1)
        stride = layer.stride[0]
        return centers if stride == 1 else centers[:, ::stride, ::stride]

    def _aggregate_values(
        self, values: Tensor, offset: Tensor, mask: Tensor, gate_input: Tensor | None = None
    ) -> Tensor:
        """Aggregate `values` with `offset` and `mask`, and apply the optional center feature gate.

        If `gate_input` is None, the gate reads the aggregated values, as in DCNv4.
        """
        if self.remove_center:
            offset, mask = insert_center_tap(offset, mask, self.group)
        output = self.aggregation(values.permute(0, 3, 1, 2), offset, mask).permute(0, 2, 3, 1)
        if not self.center_feature_scale:
            return output
        gate = linear(
            output if gate_input is None else gate_input,
            self.center_feature_scale_proj_weight,
            self.center_feature_scale_proj_bias,
        )
        gate = gate.sigmoid().repeat_interleave(self.channels // self.group, 3)
        return output + gate * (self._select_window_centers(values) - output)

    def extra_repr(self) -> str:
        return format_attributes(self, "channels group center_feature_scale remove_center")


def _validate_odd_size(name: str, size: int) -> None:
    if not isinstance(size, int) or size < 1 or size % 2 == 0:
        raise ValueError(f"{name} must be a positive odd integer, got {size!r}")


def _create_depthwise_conv(channels: int, size: int, **factory: Unpack[FactoryKwargs]) -> nn.Conv2d:
    _validate_odd_size("dw_kernel_size", size)
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels, **factory)


class _ToChannelsLast(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1)


class DCNv3(_AggregationLayer):
    """The DCNv3 layer (Wang et al. 2023).

    The input and the output are [batch, height, width, channels]. The batch axis is optional.

    Args:
        pad: zero padding. The default preserves the size at `stride=1`.
        dw_kernel_size: kernel size of the depthwise convolution that precedes the offset
            predictor. The default is `kernel_size`.
        act_layer: activation after the depthwise convolution: "GELU", "ReLU" or "SiLU".
        norm_layer: normalization before the activation: "LN" or "BN".
        center_feature_scale: blend the output with the center feature through a learned gate.
        remove_center: omit the center tap.
    """

    offset_predictor_names = "offset", "mask"

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        group: int = 4,
        offset_scale: float = 1.0,
        dilation: int = 1,
        *,
        stride: int = 1,
        pad: int | None = None,
        dw_kernel_size: int | None = None,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        geometry = kernel_size, group, offset_scale, dilation, stride, pad
        super().__init__(channels, *geometry, center_feature_scale, remove_center, **factory)
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"act_layer must be one of {list(_ACTIVATIONS)}, got {act_layer!r}")
        if norm_layer == "LN":
            norm = nn.Sequential(_ToChannelsLast(), nn.LayerNorm(channels, eps=1e-6, **factory))
        elif norm_layer == "BN":
            norm = nn.Sequential(nn.BatchNorm2d(channels, **factory), _ToChannelsLast())
        else:
            raise ValueError(f"norm_layer must be 'LN' or 'BN', got {norm_layer!r}")
        self.output_proj = create_projection(channels, **factory)
        depthwise = _create_depthwise_conv(channels, dw_kernel_size or kernel_size, **factory)
        self.dw_conv = nn.Sequential(depthwise, norm, _ACTIVATIONS[act_layer]())
        self.offset = OffsetLinear(channels, 2 * group * self.tap_count, **factory)
        self.mask = OffsetLinear(channels, group * self.tap_count, **factory)
        self.input_proj = create_projection(channels, **factory)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return DCNv3.forward(self, input[None])[0]
        self._validate_input(input)
        context = self._select_window_centers(self.dw_conv(input.permute(0, 3, 1, 2)))
        mask = _split_groups(self.mask(context), self.group).softmax(4).flatten(3)
        output = self._aggregate_values(self.input_proj(input), self.offset(context), mask, context)
        return self.output_proj(output)


class DCNv4(_AggregationLayer):
    """The DCNv4 layer (Xiong et al. 2024), with unnormalized, zero-initialized tap weights.

    Args:
        dw_kernel_size: kernel size of a depthwise convolution that precedes the offset
            predictor. None omits this convolution.
        output_bias: whether `output_proj` has a bias.
        without_pointwise: omit `value_proj` and `output_proj`.

    The other arguments are the same as in `DCNv3`.
    """

    offset_predictor_names = ("offset_mask",)

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        group: int = 4,
        offset_scale: float = 1.0,
        dilation: int = 1,
        *,
        stride: int = 1,
        pad: int | None = None,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        geometry = kernel_size, group, offset_scale, dilation, stride, pad
        super().__init__(channels, *geometry, center_feature_scale, remove_center, **factory)
        self.output_proj = (
            nn.Identity()
            if without_pointwise
            else create_projection(channels, output_bias, **factory)
        )
        self.offset_mask_dw = (
            _create_depthwise_conv(channels, dw_kernel_size, **factory) if dw_kernel_size else None
        )
        padded_channels = 8 * math.ceil(3 * group * self.tap_count / 8)
        self.offset_mask = OffsetLinear(channels, padded_channels, **factory)
        self.value_proj = (
            nn.Identity() if without_pointwise else create_projection(channels, **factory)
        )

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
        """Apply DCNv4 to `input` [batch, height, width, channels]. The batch axis is optional.

        With `shape=(height, width)`, `input` may be flattened to [batch, height·width, channels].
        """
        if input.dim() == 2 and shape is not None:
            return DCNv4.forward(self, input[None], shape)[0]
        if input.dim() == 3 and shape is not None:
            if input.shape[1] != shape[0] * shape[1]:
                raise ValueError(
                    "input must be [batch, height·width, channels] for "
                    f"shape={tuple(shape)}, got {list(input.shape)}"
                )
            return DCNv4.forward(
                self, input.reshape(input.shape[0], *shape, input.shape[2])
            ).flatten(1, 2)
        if input.dim() == 3:
            # Without `shape`, the authors' layer reads such an input as a batch of square maps.
            if math.isqrt(input.shape[1]) ** 2 == input.shape[1]:
                raise ValueError(
                    f"input {list(input.shape)} is ambiguous: pass shape=(height, width) if input "
                    "is [batch, height·width, channels], or add a batch axis if input is "
                    "[height, width, channels]"
                )
            return DCNv4.forward(self, input[None])[0]
        self._validate_input(input)
        context = input
        if self.offset_mask_dw is not None:
            context = self.offset_mask_dw(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        offset_mask = self.offset_mask(self._select_window_centers(context))
        offset, mask = split_offset_mask(offset_mask, self.group, self.tap_count)
        return self.output_proj(self._aggregate_values(self.value_proj(input), offset, mask))


class ConvWithDCN(nn.Conv2d):
    """A convolution followed by `dcn`, a zero-initialized residual DCNv3 or DCNv4 branch."""

    def __init__(self, conv: nn.Conv2d, layer_type: type[DCNv3 | DCNv4], group: int) -> None:
        """Copy the hyperparameters of `conv`, and add a `layer_type` branch with `group` groups."""
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation
        args: tuple = conv.in_channels, conv.out_channels, *geometry, conv.groups, False
        super().__init__(*args, padding_mode=conv.padding_mode)  # type: ignore[misc]
        self.dcn = layer_type(self.out_channels, group=group)
        self.branch_loaded = False
        self.reset_dcn_branch()

    def reset_dcn_branch(self) -> None:
        """Make the output of `dcn` zero, unless a checkpoint set its weights."""
        if self.branch_loaded:
            return
        zero_offset_predictors(self.dcn)
        for name, parameter in self.dcn.output_proj.named_parameters():
            # DCNv4's tap weights are already zero, and get no gradient if `output_proj.weight` is
            # zero too.
            if name == "bias" or isinstance(self.dcn, DCNv3):
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return self.forward(input[None])[0]
        features = super().forward(input)
        return features + self.dcn(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state:
            self.branch_loaded = any(key.startswith(f"{prefix}dcn.") for key in state)
            if not self.branch_loaded:  # Preserve the output of a non-deformable model's weights.
                self.reset_dcn_branch()
                state.update(self.dcn.state_dict(prefix=f"{prefix}dcn."))
        super()._load_from_state_dict(state, prefix, *args)
