"""Attention and aggregation: each item is the weighted sum of its samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...common import Gradients, Window
from .accumulation import compute_fixed_point_scale, from_fixed_point
from .gather import gather_samples
from .points import Layer, Points
from .scatter import scatter_gradients


def _compute_gradients(
    grad_output: Tensor, needs_value_grad: bool, value: Tensor, points: Points, layer: Layer
) -> Gradients:
    assert points.mask is not None
    value, grad_value, scale = value.contiguous(), None, None
    if needs_value_grad:
        scale = compute_fixed_point_scale(points.mask.numel(), grad_output, points.mask)
        grad_value = torch.empty_like(value, dtype=None if scale is None else torch.int64)
    grad_offset = torch.empty_like(points.offset, memory_format=torch.contiguous_format)
    grad_mask = torch.empty_like(points.mask, memory_format=torch.contiguous_format)
    grads = grad_value, grad_offset, grad_mask
    scatter_gradients(grads, grad_output.contiguous(), value, points, layer, scale)
    return None if grad_value is None else from_fixed_point(grad_value, scale), *grads[1:]


def _describe_attention(
    value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Points, Layer]:
    _, query_count, heads, levels, point_count = weights.shape
    step = heads * levels * point_count
    sizes = query_count, 1, value.shape[1], 1, 0
    strides = 2 * step * query_count, 2 * step, 0, 1, step * query_count, step, 0, 1
    tensors = locations.contiguous(), weights.contiguous(), spatial_shapes.contiguous()
    layer = Layer(heads, value.shape[3], levels * point_count, levels)
    return Points(*tensors, sizes, strides), layer


def run_attention(output: Tensor, value: Tensor, *operands: Tensor) -> None:
    gather_samples(output, value.contiguous(), *_describe_attention(value, *operands))


def run_attention_backward(
    grad_output: Tensor, needs_grad: Sequence[bool], value: Tensor, *operands: Tensor
) -> Gradients:
    description = _describe_attention(value, *operands)
    grads = _compute_gradients(grad_output, needs_grad[0], value, *description)
    return grads[0], None, grads[1], grads[2]


def _describe_aggregation(
    input: Tensor, offset: Tensor, mask: Tensor, window: Window
) -> tuple[Points, Layer]:
    (_, height, width, channels), (_, rows, columns, mask_channels) = input.shape, mask.shape
    tap_count = window.kernel_size[0] * window.kernel_size[1]
    groups = mask_channels // tap_count
    sizes = rows, columns, height, width, 0
    points = Points(offset, mask, None, sizes, offset.stride() + mask.stride())
    return points, Layer(groups, channels // groups, tap_count, 1, window)


def run_aggregation(
    output: Tensor, input: Tensor, *arguments: *tuple[Tensor, Tensor, Window]
) -> None:
    gather_samples(output, input.contiguous(), *_describe_aggregation(input, *arguments))


def run_aggregation_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    input: Tensor,
    *arguments: *tuple[Tensor, Tensor, Window],
) -> Gradients:
    description = _describe_aggregation(input, *arguments)
    return _compute_gradients(grad_output, needs_grad[0], input, *description)
