"""The operator of DCNv3 (Wang et al. 2023) and DCNv4 (Xiong et al. 2024)."""

import math

import torch
from torch import Tensor

from . import onnx
from .common import (
    IntPair,
    OperatorType,
    Window,
    compute_output_size,
    to_int_pair,
    validate_tensors,
)
from .dispatch import Operator


def deform_aggregate(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: IntPair,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    offset_scale: float = 1.0,
) -> Tensor:
    """Return the `mask`-weighted sum of bilinear samples of `input`, for each channel group.

    All tensors are channels-last. N is the batch size, G the group count, d the channels per group,
    k the kernel size, and Ho × Wo the output size.

    Args:
        input: [N, H, W, G·d].
        offset: [N, Ho, Wo, G·k²·2]: group, then tap in column-major order, then (dx, dy).
        mask: [N, Ho, Wo, G·k²].
        offset_scale: multiplies both `offset` and the regular grid.

    Returns:
        [N, Ho, Wo, G·d].
    """
    window = (
        to_int_pair("kernel_size", kernel_size, 1),
        to_int_pair("stride", stride, 1),
        to_int_pair("padding", padding, 0),
        to_int_pair("dilation", dilation, 1),
    )
    validate_tensors(input, "input", "[N, H, W, C]", offset=offset, mask=mask)
    batch_size, height, width, channels = input.shape
    size, tap_count = compute_output_size((height, width), *window), window[0][0] * window[0][1]
    groups = max(1, offset.shape[3] // (2 * tap_count)) if offset.dim() == 4 else 1
    for name, tensor, values_per_tap in (("offset", offset, 2), ("mask", mask, 1)):
        expected = (batch_size, *size, values_per_tap * groups * tap_count)
        if tensor.shape != expected or channels % groups:
            raise ValueError(
                f"{name} must be {list(expected)} for {groups} group(s) of {tap_count} taps, and "
                f"the group count must divide the {channels} channels; got {list(tensor.shape)}. "
                "All tensors are channels-last: [N, H, W, C]"
            )
    if onnx.is_exporting():  # Every runtime supports the definition's gathers and products.
        return _operator.compute_definition(input, offset, mask, offset_scale, *window)
    return _operator((input, offset, mask), (float(offset_scale), *window))


def _create_output(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    offset_scale: float,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    return input.new_empty((*mask.shape[:3], input.shape[3]))


def _pack_options(*arguments: Tensor) -> tuple[Window]:
    offset_scale, kernel_size, stride, padding, dilation = arguments[3:]
    pairs = tuple(kernel_size), tuple(stride), tuple(padding), tuple(dilation)
    return (Window(*pairs, float(offset_scale)),)


def _count_flops(
    input: torch.Size,
    offset: torch.Size,
    mask: torch.Size,
    _: float,
    kernel_size: list[int],
    *__: object,
) -> int:
    return 2 * math.prod(mask[:3]) * input[3] * math.prod(kernel_size)


_operator = Operator("deform_aggregate", OperatorType.AGGREGATION, _create_output, _pack_options)
_operator.register_flops(_count_flops, factors=(1, 2, 2))
