"""The sampling coordinates of each operator, in torch. Pixel `i` is at coordinate `i`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .common import Window


class BinGrids(NamedTuple):
    """The sampling grid of each bin, with points at `origin + i * step` for `i < sample_count`."""

    batch_index: Tensor  # [RoIs]
    origin: Tensor  # [RoIs, groups, (y, x), bins]
    step: Tensor  # [RoIs, (y, x)], never negative
    sample_count: Tensor  # [RoIs, (y, x)]. A float, because a huge box overflows any integer.


def create_grid_indices(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the (row, column) indices of a grid of `size` as [2, cells], in row-major order."""
    i, j = (torch.arange(length, device=device).to(dtype) for length in size)
    return torch.stack(torch.meshgrid(i, j, indexing="ij")).flatten(1)


def _compute_window_positions(offset: Tensor, taps: Tensor, window: Window) -> Tensor:
    """Return the sampling positions of `window`, shifted by `offset`.

    On each axis, a position is `output index · stride - padding + center + offset_scale · (tap ·
    dilation - center + offset)`. `offset` and the result are [batch, height, width, groups, taps,
    (y, x)].
    """
    (kernel_size, stride, padding, dilation, offset_scale), positions = window, []
    for axis in range(2):
        center = dilation[axis] * (kernel_size[axis] - 1) // 2
        output = torch.arange(offset.shape[1 + axis], device=offset.device).to(offset.dtype)
        anchor = (output * stride[axis] - padding[axis] + center).view(-1, *[1] * (3 - axis))
        regular = anchor + offset_scale * (taps[axis] * dilation[axis] - center)
        positions.append(regular + offset_scale * offset[..., axis])
    return torch.stack(positions, 5)


def compute_tap_positions(offset: Tensor, window: Window) -> Tensor:
    """Return a convolution's sampling positions as [batch, height, width, groups, taps, (y, x)].

    This is equation 2 of Dai et al. 2017.
    """
    taps = create_grid_indices(window.kernel_size, offset.dtype, offset.device)
    offset = _split_points(offset.permute(0, 2, 3, 1), window.kernel_size)
    return _compute_window_positions(offset, taps, window)


def compute_aggregation_positions(offset: Tensor, window: Window) -> Tensor:
    """Return DCNv3's sampling positions. `offset` has column-major taps and (dx, dy) order."""
    taps = create_grid_indices(window.kernel_size[::-1], offset.dtype, offset.device).flip(0)
    return _compute_window_positions(
        _split_points(offset, window.kernel_size).flip(5), taps, window
    )


def _split_points(offset: Tensor, kernel_size: Sequence[int]) -> Tensor:
    tap_count = kernel_size[0] * kernel_size[1]
    return offset.reshape(*offset.shape[:3], offset.shape[3] // (2 * tap_count), tap_count, 2)


def compute_roi_extent(rois: Tensor, spatial_scale: float) -> tuple[Tensor, Tensor]:
    """Return each RoI's corner (y, x) and size (h, w) on the feature map.

    Pixel `i` covers `[i, i + 1) / spatial_scale` of the image, so at scale 1/16 the box edge
    `x = 24` is the center of pixel 1 and maps to 1.0.
    """
    corners = rois[:, 1:].flip(1) * spatial_scale - 0.5
    return corners[:, 2:], corners[:, :2] - corners[:, 2:]


def compute_bin_grids(
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> BinGrids:
    """Return the sampling grids of the bins of `rois`, shifted by `gamma · offset · RoI size`."""
    corner, size = compute_roi_extent(rois, spatial_scale)
    bin_size = torch.stack([size[:, 0] / output_size[0], size[:, 1] / output_size[1]], 1)
    if sampling_ratio > 0:
        count = torch.full_like(size, sampling_ratio)
    else:
        count = bin_size.ceil().clamp(min=0)
    step = bin_size / count.clamp(min=1)
    # Samples are at the centers of a bin's sub-cells. An inverted box has a negative step.
    first = corner + step / 2 + (count - 1).clamp(min=0) * step.clamp(max=0)
    bins = create_grid_indices(output_size, rois.dtype, rois.device)
    origin = (first[..., None] + bins * bin_size[..., None])[:, None]
    if offset is not None:
        shift_yx = offset.reshape(-1, offset.shape[1] // 2, 2, bins.shape[1]).flip(2)
        origin = origin + shift_yx * (gamma * size[:, None, :, None])
    return BinGrids(rois[:, 0].long(), origin, step.abs(), count)
