"""Deformable convolution layers, with given offsets or with their own offset predictor."""

import math
from typing import Any, Unpack

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import batch_norm, pad

from ..ops import deform_conv2d
from ..ops.common import IntPair, to_int_pair
from .common import FactoryKwargs, StateDict, format_attributes
from .offset_predictors import OffsetConv

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


class DeformConv2d(torchvision.ops.DeformConv2d):
    """A subclass of torchvision's `DeformConv2d` that uses mmdeform's kernels.

    The constructor accepts all arguments of `nn.Conv2d`.

    `padding="same"` also accepts a stride above 1. The output size is then `ceil(size / stride)`,
    as in TensorFlow.
    """

    __repr__ = nn.Module.__repr__  # torchvision's `__repr__` ignores `extra_repr` and submodules.
    # mmcv's `ConvModule` reads these two attributes of `nn.Conv2d`.
    transposed, output_padding = False, (0, 0)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair | str = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        nn.Module.__init__(self)  # torchvision's constructor has no `device` or `dtype`.
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must be positive and divide in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise ValueError(f"padding must be integers, 'same' or 'valid', got {padding!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = tuple(to_int_pair("kernel_size", kernel_size, 1))
        self.stride = tuple(to_int_pair("stride", stride, 1))
        self.dilation = tuple(to_int_pair("dilation", dilation, 1))
        self.padding_mode, self.pads_input = padding_mode, padding_mode != "zeros"
        self.same_padding = padding == "same"
        if self.same_padding:
            left, right, top, bottom = self._get_input_padding(*self.stride)
            self.pads_input |= (left, top) != (right, bottom) or self.stride != (1, 1)
            padding = top, left
        self.padding = tuple(to_int_pair("padding", 0 if isinstance(padding, str) else padding, 0))
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape, **factory))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, **factory)) if bias else None
        )
        self.reset_parameters()

    def _get_input_padding(self, height: int, width: int) -> list[int]:
        """Return the (left, right, top, bottom) padding for an input of `height` × `width`."""
        if not self.same_padding:
            return [self.padding[1], self.padding[1], self.padding[0], self.padding[0]]
        margins = []
        for axis, size in ((1, width), (0, height)):
            extent = self.dilation[axis] * (self.kernel_size[axis] - 1)
            total = max(extent - (size - 1) % self.stride[axis], 0)
            margins += [total // 2, total - total // 2]
        return margins

    def _pad_input(self, input: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Return `input` and the remaining padding for `deform_conv2d`.

        The operator supports only symmetric zero padding, so any other padding is applied here.
        """
        if not self.pads_input:
            return input, self.padding
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return pad(input, self._get_input_padding(*input.shape[-2:]), mode), (0, 0)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Convolve `input` with taps shifted by `offset`. The batch axis is optional."""
        if input.dim() == 3:
            mask = None if mask is None else mask[None]
            return DeformConv2d.forward(self, input[None], offset[None], mask)[0]
        input, padding = self._pad_input(input)
        geometry = self.stride, padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask)

    def extra_repr(self) -> str:
        padding = "same" if self.same_padding else self.padding
        return (
            f"{self.in_channels}, {self.out_channels}, "
            f"{format_attributes(self, 'kernel_size stride dilation groups padding_mode')}, "
            f"padding={padding!r}, bias={self.bias is not None}"
        )


class Conv2d(DeformConv2d):
    """An intermediate base class whose name lets `init_cfg` select `DeformConv` as "Conv2d"."""


class DeformConv(Conv2d):
    """A replacement for `nn.Conv2d` that predicts its own offsets with `conv_offset`.

    The layer can load the weights of `nn.Conv2d`, and of mmcv's `DCN` and `DCNv2`.

    Args:
        deform_groups: number of input channel groups, each with its own offsets.
        modulated: multiply each tap by `mask_scale · sigmoid`. The buffer `mask_scale` is 1, as in
            mmcv, or 2 if the weights come from an `nn.Conv2d`, to preserve that output.
        pointwise_offsets: give `conv_offset` a 1×1 kernel instead of `kernel_size`. The default
            is true for a depthwise layer. Loading a state dict switches to the stored kernel size.
    """

    offset_predictor_names = ("conv_offset",)  # `dcn_offset_lr_mult` applies to these submodules.
    mask_scale: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair | str = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
        deform_groups: int = 1,
        modulated: bool = False,
        *,
        padding_mode: str = "zeros",
        pointwise_offsets: bool | None = None,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        if deform_groups < 1 or in_channels % deform_groups:
            raise ValueError(
                f"deform_groups={deform_groups} must be positive and divide "
                f"in_channels={in_channels}"
            )
        geometry = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, padding_mode, **factory
        )
        self.deform_groups, self.modulated, self.offsets_loaded = deform_groups, modulated, False
        self.tap_count = deform_groups * math.prod(self.kernel_size)
        offset_channels = (3 if modulated else 2) * self.tap_count
        self.conv_offset = OffsetConv(in_channels, offset_channels, 1, **factory)
        self.conv_offset.stride, self.conv_offset.dilation = self.stride, self.dilation
        is_depthwise = groups == in_channels > 1
        self._resize_offset_kernel(is_depthwise if pointwise_offsets is None else pointwise_offsets)
        self.register_buffer("mask_scale", torch.ones((), **factory) if modulated else None)

    def _resize_offset_kernel(self, pointwise: bool) -> None:
        """Resize `conv_offset` in place, so that an existing optimizer keeps its parameters."""
        predictor = self.conv_offset
        predictor.kernel_size = (1, 1) if pointwise else self.kernel_size
        predictor.padding = (0, 0) if pointwise or self.pads_input else self.padding
        shape = *predictor.weight.shape[:2], *predictor.kernel_size
        predictor.weight.data, predictor.weight.grad = predictor.weight.new_zeros(shape), None
        self.pointwise_offsets = pointwise

    def match_offset_kernel(self, state: StateDict, prefix: str) -> None:
        """Resize the kernel of `conv_offset` to match its weight in `state`, under `prefix`."""
        stored = state.get(f"{prefix}conv_offset.weight")
        if stored is not None and stored.shape[2:] != self.conv_offset.kernel_size:
            self._resize_offset_kernel(stored.shape[2:] == (1, 1))

    def reset_parameters(self) -> None:
        """Initialize the filters as mmcv does, and the offset predictor to zero."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        if hasattr(self, "conv_offset"):
            self.conv_offset.reset_parameters()
            if self.modulated:
                nn.init.ones_(self.mask_scale)

    def init_weights(self) -> None:
        """Zero `conv_offset`, unless its weights were loaded from a checkpoint."""
        if not self.offsets_loaded:
            self.conv_offset.reset_parameters()

    def compute_weight(self) -> Tensor:
        """Return the filters that `forward` applies."""
        return self.weight

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        """Convolve `input` [batch, channels, height, width]. The batch axis is optional."""
        if input.dim() == 3:
            return DeformConv.forward(self, input[None])[0]
        input, padding = self._pad_input(input)
        context = input
        if self.pointwise_offsets:
            context = align_to_window_centers(input, self.kernel_size, padding, self.dilation)
        offset, mask = self.conv_offset(context), None
        if self.modulated:
            offset, mask = offset.split([2 * self.tap_count, self.tap_count], 1)
            mask = self.mask_scale * mask.sigmoid()
        geometry = self.stride, padding, self.dilation
        return deform_conv2d(input, offset, self.compute_weight(), self.bias, *geometry, mask)

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        self.match_offset_kernel(state, prefix)
        if f"{prefix}weight" in state:
            self.offsets_loaded = f"{prefix}conv_offset.weight" in state
            if not self.offsets_loaded:
                for name, parameter in self.conv_offset.named_parameters(f"{prefix}conv_offset"):
                    state[name] = torch.zeros_like(parameter)
            if self.modulated:
                scale = 1.0 if self.offsets_loaded else 2.0
                state.setdefault(f"{prefix}mask_scale", torch.tensor(scale))
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {format_attributes(self, 'deform_groups modulated')}"


class StandardizedDeformConv(DeformConv, Conv2d):
    """A `DeformConv` with weight standardization, converted from one of timm's `StdConv2d` layers.

    `make_deformable` sets `eps`, and the `gain` and `scale` of a `ScaledStdConv2d`.
    """

    eps: float
    gain: nn.Parameter | None
    scale: float

    def compute_weight(self) -> Tensor:
        gain = None if self.gain is None else self.scale * self.gain.flatten()
        filters = self.weight.reshape(1, self.out_channels, -1)
        return batch_norm(filters, None, None, gain, training=True, eps=self.eps).view(
            self.weight.shape
        )


def match_offset_kernels(model: nn.Module, state: StateDict) -> None:
    """Resize the offset kernel of each `DeformConv` in `model` to match its weight in `state`."""
    for name, layer in model.named_modules():
        if isinstance(layer, DeformConv):
            layer.match_offset_kernel(state, f"{name}." if name else "")


def align_to_window_centers(
    features: Tensor,
    kernel_size: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Tensor:
    """Pad or crop the NCHW `features` to the window centers of a convolution with stride 1."""
    margins = []
    for axis in (1, 0):
        extent = dilation[axis] * (kernel_size[axis] - 1)
        margins += [padding[axis] - extent // 2, padding[axis] - (extent + 1) // 2]
    return pad(features, margins) if any(margins) else features
