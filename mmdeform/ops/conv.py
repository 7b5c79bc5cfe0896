"""Deformable convolution, v1 (Dai et al. 2017) and v2 (Zhu et al. 2019)."""

import math

import torch
from torch import Tensor

from . import onnx
from .common import (
    IntPair,
    OperatorType,
    Window,
    compute_output_size,
    create_empty,
    to_int_pair,
    validate_tensors,
)
from .dispatch import Operator


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Return the convolution of `input` with `weight`, with each tap shifted by `offset`.

    Out-of-bounds pixels count as 0. N is the batch size, C and O are the input and output channel
    counts, G is the offset group count, kh × kw the kernel size, and Ho × Wo the output size.

    Args:
        input: [N, C, H, W]. The result has the same memory format and, without autocast, dtype.
        offset: [N, 2·G·kh·kw, Ho, Wo] in pixels: offset group, then tap, then (dy, dx).
        weight: [O, C / groups, kh, kw].
        mask: [N, G·kh·kw, Ho, Wo], or None for v1.
    """
    steps = (
        to_int_pair("stride", stride, 1),
        to_int_pair("padding", padding, 0),
        to_int_pair("dilation", dilation, 1),
    )
    validate_tensors(
        input,
        "input",
        "[batch, channels, height, width]",
        ("bias", "mask"),
        offset=offset,
        weight=weight,
        bias=bias,
        mask=mask,
    )
    _validate_shapes(input, offset, weight, bias, mask, *steps)
    if torch._C._is_any_autocast_enabled() and not input.is_meta and input.dtype != torch.float64:
        device_type = input.device.type
        if torch.is_autocast_enabled(device_type):
            input = input.to(torch.get_autocast_dtype(device_type))
    if onnx.is_exporting():
        return onnx.export_conv(_operator, input, offset, weight, bias, mask, *steps)
    return _operator((input, offset, weight, bias, mask), steps)


def _validate_shapes(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *steps: list[int],
) -> None:
    batch_size, channels, *size = input.shape
    if weight.dim() != 4 or weight.numel() == 0 or channels % weight.shape[1]:
        raise ValueError(
            f"weight must be [filters, {channels} / groups, kernel height, kernel width], "
            f"got {list(weight.shape)}"
        )
    filter_count, group_channels, *kernel_size = weight.shape
    if filter_count % (channels // group_channels):
        raise ValueError(
            f"weight {list(weight.shape)} implies groups={channels // group_channels} for "
            f"{channels} input channels, which does not divide its {filter_count} filters"
        )
    if bias is not None and bias.shape != (filter_count,):
        raise ValueError(f"bias must be [{filter_count}], got {list(bias.shape)}")
    height, width = compute_output_size(size, kernel_size, *steps)
    tap_count = kernel_size[0] * kernel_size[1]
    offset_groups = max(1, offset.shape[1] // (2 * tap_count)) if offset.dim() == 4 else 1
    for name, tensor, values_per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        expected = (batch_size, values_per_tap * offset_groups * tap_count, height, width)
        if tensor is not None and tensor.shape != expected:
            raise ValueError(
                f"{name} must be {list(expected)} for {offset_groups} offset group(s) of "
                f"{tap_count} taps, got {list(tensor.shape)}"
            )
    if channels % offset_groups:
        raise ValueError(
            f"offset {list(offset.shape)} has {offset_groups} groups, which does not divide the "
            f"channels of input {list(input.shape)}"
        )


def _create_output(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    batch_size, _, height, width = offset.shape
    return create_empty((batch_size, weight.shape[0], height, width), input)


def _pack_options(*arguments: Tensor) -> tuple[Window]:
    _, _, weight, _, _, stride, padding, dilation = arguments
    return (Window(tuple(weight.shape[2:]), tuple(stride), tuple(padding), tuple(dilation)),)


def _count_flops(input: torch.Size, offset: torch.Size, weight: torch.Size, *_: object) -> int:
    """Return the FLOP count of a standard convolution, which excludes the interpolation."""
    return 2 * offset[0] * offset[2] * offset[3] * math.prod(weight)


_operator = Operator("deform_conv2d", OperatorType.CONVOLUTION, _create_output, _pack_options)
_operator.register_flops(_count_flops, factors=(1, 1, 2, 0, 1))
