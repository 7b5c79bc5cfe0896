"""Sampling coordinates for convolution, aggregation and attention.

An *item* is one output position of one image. It has `points` sampling points in each group, and
point `(item * groups + group) * points + index` is element `index` of the item's group.
"""

import itertools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...common import SPATIAL_SHAPES_ERROR, Window

_SPATIAL_SHAPES_ERROR = tl.constexpr(SPATIAL_SHAPES_ERROR)


class Layer(NamedTuple):
    """An operator's hyperparameters. Attention uses `levels`, and other operators use `window`."""

    groups: int
    depth: int
    points: int
    levels: int = 1
    window: Window = Window((1, 1), (0, 0), (0, 0), (0, 0))
    x_first: bool = True  # True: (x, y) offsets, column-major taps. False: (y, x), row-major.
    column_depth: int = 0  # Input channels per weight group, where a column matrix exists.


class Points(NamedTuple):
    """The operands that locate the sampling points."""

    offset: Tensor
    mask: Tensor | None
    spatial_shapes: Tensor | None
    # Output height and width, input height and width, and the first output row's index. Attention
    # has one column of queries, and its flattened levels are one column of rows.
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # Image, row, column and channel; of `offset`, then of `mask`.

    @property
    def index_bound(self) -> int:
        """An upper bound of the indices into `offset`, `mask` and their gradients."""
        tensors = self.offset, self.offset if self.mask is None else self.mask
        storage_bytes = max(tensor.untyped_storage().nbytes() for tensor in tensors)
        return max(self.offset.numel(), storage_bytes // 2)


class Constants(NamedTuple):
    """The compile-time constants: the fields of a `Layer`, and the tile size of one program."""

    groups: int
    depth: int
    points: int
    levels: int
    kernel_height: int
    kernel_width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    offset_scale: float
    x_first: bool
    column_depth: int
    int64_indices: bool
    row_block: int
    channel_block: int
    warp_count: int
    group_block: int  # The rows of a tile of `gather_kernel` alternate between this many groups.


def create_constants(layer: Layer, int64_indices: bool, *tile: int) -> Constants:
    window = *itertools.chain(*layer.window[:4]), layer.window.offset_scale
    return Constants._make([*layer[:4], *window, *layer[5:], int64_indices, *tile])


@triton.jit
def to_index(value, C: tl.constexpr):
    return tl.cast(value, tl.int64 if C.int64_indices else tl.int32)


@triton.jit
def find_level(spatial_shapes, key, height, width, BY_BIN: tl.constexpr, C: tl.constexpr):
    """Return the height, width, first row and first bin of the level that `key` selects.

    `key` is a bin index if `BY_BIN` is true, and otherwise a level index. A level has one bin for
    each top-left corner in [-1, height) × [-1, width).
    """
    zero = to_index(key * 0, C)
    level = zero + height, zero + width, zero, zero
    if spatial_shapes is not None:
        row_end, bin_end, is_valid = to_index(0, C), to_index(0, C), height > 0
        for index in tl.static_range(C.levels):
            rows = to_index(tl.load(spatial_shapes + 2 * index), C)
            columns = to_index(tl.load(spatial_shapes + 2 * index + 1), C)
            matches = key >= (bin_end if BY_BIN else index)
            level = (
                tl.where(matches, rows, level[0]),
                tl.where(matches, columns, level[1]),
                tl.where(matches, row_end, level[2]),
                tl.where(matches, bin_end, level[3]),
            )
            row_end, bin_end = row_end + rows * columns, bin_end + (rows + 1) * (columns + 1)
            is_valid &= (rows > 0) & (columns > 0)
        tl.device_assert(is_valid & (row_end == height), _SPATIAL_SHAPES_ERROR)
    return level


@triton.jit
def locate_items(item, output_height, output_width, C: tl.constexpr):
    """Return each item's image, output row and output column."""
    row = item // to_index(output_width, C)
    image = row // to_index(output_height, C)
    return image, row - image * to_index(output_height, C), item - row * to_index(output_width, C)


@triton.jit
def _compute_address(position, channel, strides, C: tl.constexpr):
    start = position[0] * to_index(strides[0], C) + position[1] * to_index(strides[1], C)
    return start + position[2] * to_index(strides[2], C) + channel * to_index(strides[3], C)


@triton.jit
def load_points(
    offset, mask, spatial_shapes, offset_strides, mask_strides, first_output_row,
    position, group, index, level, valid, C: tl.constexpr,
):  # fmt: skip
    """Return y, x and the weight of point `index` of the items at `position`."""
    channel = group * C.points + index
    address = offset + _compute_address(position, 2 * channel, offset_strides, C)
    y = tl.load(address, valid, 0).to(tl.float32)
    x = tl.load(address + to_index(offset_strides[3], C), valid, 0).to(tl.float32)
    weight = tl.full(y.shape, 1, tl.float32)
    if mask is not None:
        weight = tl.load(mask + _compute_address(position, channel, mask_strides, C), valid, 0)
    i, j = index // C.kernel_width, index % C.kernel_width
    if C.x_first:
        y, x, i, j = x, y, index % C.kernel_height, index // C.kernel_height
    if spatial_shapes is not None:
        y, x = y * level[0] - 0.5, x * level[1] - 0.5
    else:
        CENTER_Y: tl.constexpr = C.dilation_y * (C.kernel_height - 1) // 2
        CENTER_X: tl.constexpr = C.dilation_x * (C.kernel_width - 1) // 2
        top = (position[1] + to_index(first_output_row, C)) * C.stride_y - C.padding_y + CENTER_Y
        left = position[2] * C.stride_x - C.padding_x + CENTER_X
        y = top + C.offset_scale * (i * C.dilation_y - CENTER_Y) + C.offset_scale * y
        x = left + C.offset_scale * (j * C.dilation_x - CENTER_X) + C.offset_scale * x
    return y, x, weight.to(tl.float32)


@triton.jit
def find_top_left(y, x, level, valid, C: tl.constexpr):
    """Return the top-left corner of (`y`, `x`), the fractional parts, and an in-bounds mask."""
    top, left = tl.floor(y), tl.floor(x)
    # The comparison is in floating point, so that a NaN or huge coordinate is never an index.
    valid &= (top >= -1) & (top < level[0]) & (left >= -1) & (left < level[1])
    row, column = to_index(tl.where(valid, top, 0), C), to_index(tl.where(valid, left, 0), C)
    return row, column, y - top, x - left, valid


@triton.jit
def compute_corner_indices(first_row, row, column, level, valid, group, channel, C: tl.constexpr):
    """Return the element indices and masks [rows, channels] of four corners, in row-major order."""
    CHANNELS: tl.constexpr = C.groups * C.depth
    pixel = first_row + level[2] + row * level[1] + column
    top = (pixel * C.groups + group)[:, None] * C.depth + channel[None, :]
    bottom = ((pixel + level[1]) * C.groups + group)[:, None] * C.depth + channel[None, :]
    has_top, has_bottom = valid & (row >= 0), valid & (row + 1 < level[0])
    has_left, has_right = column >= 0, column + 1 < level[1]
    masks = (
        expand_mask(has_top & has_left, channel, C),
        expand_mask(has_top & has_right, channel, C),
        expand_mask(has_bottom & has_left, channel, C),
        expand_mask(has_bottom & has_right, channel, C),
    )
    return (top, top + CHANNELS, bottom, bottom + CHANNELS), masks


@triton.jit
def expand_mask(valid, channel, C: tl.constexpr):
    mask = valid[:, None]
    if C.depth % C.channel_block != 0:
        mask = mask & (channel < C.depth)[None, :]
    return mask


@triton.jit
def load_corners(value, indices, masks):
    return (
        tl.load(value + indices[0], masks[0], 0).to(tl.float32),
        tl.load(value + indices[1], masks[1], 0).to(tl.float32),
        tl.load(value + indices[2], masks[2], 0).to(tl.float32),
        tl.load(value + indices[3], masks[3], 0).to(tl.float32),
    )


@triton.jit
def compute_corner_weights(weight, fraction_y, fraction_x):
    upper, lower = weight * (1 - fraction_y), weight * fraction_y
    return (
        (upper * (1 - fraction_x))[:, None],
        (upper * fraction_x)[:, None],
        (lower * (1 - fraction_x))[:, None],
        (lower * fraction_x)[:, None],
    )


@triton.jit
def add_corners(total, weights, corners):
    total = total + weights[0] * corners[0] + weights[1] * corners[1]
    return total + weights[2] * corners[2] + weights[3] * corners[3]


@triton.jit
def compute_column_indices(item, group, index, channel, C: tl.constexpr):
    """Return element indices into a column matrix [items, weight groups, points, column_depth]."""
    if C.column_depth % C.depth == 0:  # The group's channels are contiguous.
        RATIO: tl.constexpr = C.column_depth // C.depth
        row = item * (C.groups * C.points) + (group // RATIO * C.points + index) * RATIO
        result = (row + group % RATIO)[:, None] * C.depth + channel[None, :]
    else:
        channel = (item * 0 + group)[:, None] * C.depth + channel[None, :]
        row = item * (C.groups * C.depth // C.column_depth * C.points) + index
        row = row[:, None] + channel // C.column_depth * C.points
        result = row * C.column_depth + channel % C.column_depth
    return result
