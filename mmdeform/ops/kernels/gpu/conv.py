"""Convolution: gather a channels-last column matrix, then apply the filters as a 1×1 convolution.

cuDNN runs the 1×1 convolution, with the TF32 and determinism settings of `nn.Conv2d`. The
backward pass recomputes the columns. A depthwise forward pass needs no column matrix.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...common import Gradients, Window, convert_layout, create_empty, match_layout
from .accumulation import compute_fixed_point_scale, from_fixed_point
from .gather import gather_samples
from .layout import copy_tensor, to_channels_last
from .points import Layer, Points
from .scatter import scatter_gradients

MAX_COLUMN_ELEMENTS = 1 << 28
_copy_filters = functools.partial(copy_tensor, pixel_block=16)


class _Tile(NamedTuple):
    """A range of images and of output rows. If `images` is None, the tile is the whole batch."""

    images: slice | None
    rows: slice = slice(0, None)

    def select_input[T: (Tensor, Tensor | None)](self, tensor: T) -> T:
        return tensor if tensor is None or self.images is None else tensor[self.images]

    def select_output[T: (Tensor, Tensor | None)](self, tensor: T) -> T:
        if tensor is None or self.images is None:
            return tensor
        return tensor[self.images, :, self.rows]


def _iterate_tiles(offset: Tensor, layer: Layer) -> Iterator[_Tile]:
    """Yield tiles of at most `MAX_COLUMN_ELEMENTS` column elements, but at least one output row."""
    batch_size, _, height, width = offset.shape
    max_rows = max(1, MAX_COLUMN_ELEMENTS // (width * layer.points * layer.groups * layer.depth))
    if batch_size * height <= max_rows:
        yield _Tile(None)
        return
    image_count = max(1, max_rows // height)
    for image in range(0, batch_size, image_count):
        for row in range(0, height, max_rows):
            yield _Tile(slice(image, image + image_count), slice(row, row + max_rows))


def _describe_layer(input: Tensor, offset: Tensor, weight: Tensor, window: Window) -> Layer:
    _, column_depth, kernel_height, kernel_width = weight.shape
    groups = offset.shape[1] // (2 * kernel_height * kernel_width)
    shape = groups, input.shape[1] // groups, kernel_height * kernel_width
    return Layer(*shape, 1, window, False, column_depth)


def _describe_points(input: Tensor, offset: Tensor, mask: Tensor | None, tile: _Tile) -> Points:
    offset, mask = tile.select_output(offset), tile.select_output(mask)
    a, b = offset.stride(), (offset if mask is None else mask).stride()
    strides = a[0], a[2], a[3], a[1], b[0], b[2], b[3], b[1]
    sizes = *offset.shape[2:], *input.shape[2:], tile.rows.start
    return Points(offset, mask, None, sizes, strides)


def _is_depthwise(input: Tensor, weight: Tensor) -> bool:
    return weight.shape[1] == 1 and weight.shape[0] == input.shape[1]


def _convert_operands(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `input` in channels-last format, and `weight` in the kernels' or cuDNN's layout."""
    if _is_depthwise(input, weight):
        filters = weight.flatten(1).T.contiguous()
    else:
        filters = convert_layout(weight, input.dtype, torch.channels_last, _copy_filters)
        size = weight.numel() // weight.shape[0]
        filters = filters.as_strided((weight.shape[0], size, 1, 1), (size, 1, size, size))
    return to_channels_last(input, input.dtype), filters


def _create_columns(value: Tensor, points: Points, layer: Layer) -> Tensor:
    shape = points.offset.shape[0], layer.points * value.shape[1], *points.sizes[:2]
    return create_empty(shape, value, torch.channels_last)


def run_convolution(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> tuple[Tensor, Tensor]:
    layer = _describe_layer(input, offset, weight, window)
    value, filters = _convert_operands(input, weight)
    if _is_depthwise(input, weight):
        is_direct = bias is None and output.is_contiguous(memory_format=torch.channels_last)
        result = output if is_direct else create_empty(output.shape, value, torch.channels_last)
        gather_samples(
            result, value, _describe_points(input, offset, mask, _Tile(None)), layer, filters
        )
        if not is_direct:
            copy_tensor(output, result, bias)
        return value, filters
    for tile in _iterate_tiles(offset, layer):
        points = _describe_points(input, offset, mask, tile)
        columns = _create_columns(value, points, layer)
        gather_samples(columns, tile.select_input(value), points, layer)
        result = torch.conv2d(columns, filters, groups=input.shape[1] // layer.column_depth)
        if tile.images is None and bias is None and result.stride() == output.stride():
            output.set_(result)  # type: ignore[call-overload]
        else:
            copy_tensor(tile.select_output(output), result, bias)
    return value, filters


def _compute_product_gradient(
    grad_output: Tensor, columns: Tensor, filters: Tensor, operand: int
) -> Tensor:
    """Return the 1×1 convolution's gradient for `columns` (`operand` 0) or `filters` (1)."""
    options = (1, 1), (0, 0), (1, 1), False, (0, 0), columns.shape[1] // filters.shape[1]
    output_mask = operand == 0, operand == 1, False
    backward = torch.ops.aten.convolution_backward.default
    return backward(grad_output, columns, filters, None, *options, output_mask)[operand]


def run_convolution_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
    *converted: Tensor,
) -> Gradients:
    layer = _describe_layer(input, offset, weight, window)
    value, filters = converted or _convert_operands(input, weight)
    grad_output = to_channels_last(grad_output, input.dtype)
    is_depthwise, grad_value, scale, grad_filters = _is_depthwise(input, weight), None, None, None
    if needs_grad[0]:
        term_count = grad_output.numel() * layer.points
        scale = compute_fixed_point_scale(term_count, grad_output, weight, mask)
        grad_value = torch.empty_like(value, dtype=None if scale is None else torch.int64)
    grad_offset = create_empty(offset.shape, offset, torch.channels_last)
    grad_mask = None if mask is None else create_empty(mask.shape, mask, torch.channels_last)
    for tile in _iterate_tiles(offset, layer):
        points, grad = _describe_points(input, offset, mask, tile), tile.select_output(grad_output)
        point_grads = tile.select_output(grad_offset), tile.select_output(grad_mask)
        grads, images = (tile.select_input(grad_value), *point_grads), tile.select_input(value)
        columns = _create_columns(value, points, layer)
        if is_depthwise:
            dense_layer = layer._replace(column_depth=value.shape[1])
            scatter_gradients(grads, grad, images, points, dense_layer, scale, filters, columns)
        else:
            columns = _compute_product_gradient(grad, columns, filters, 0)
            columns = to_channels_last(columns, input.dtype)
            target = columns if needs_grad[2] else None
            scatter_gradients(grads, columns, images, points, layer, scale, None, target)
        if not needs_grad[2]:
            continue
        if is_depthwise:
            term = columns.sum((0, 2, 3), dtype=torch.float32).view(layer.points, -1).T
        else:
            term = _compute_product_gradient(grad, columns, filters, 1)
        grad_filters = term if grad_filters is None else grad_filters.float() + term
    if grad_value is not None:
        grad_value = match_layout(from_fixed_point(grad_value, scale), input, copy_tensor)
    if grad_filters is not None:
        filter_count, depth, *kernel_size = weight.shape
        grad_filters = grad_filters.view(filter_count, *kernel_size, depth).permute(0, 3, 1, 2)
    grad_bias = grad_output.sum((0, 2, 3), dtype=torch.float32) if needs_grad[3] else None
    return grad_value, grad_offset, grad_filters, grad_bias, grad_mask
