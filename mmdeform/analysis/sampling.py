"""The sampling positions of one call of a deformable layer.

In shapes, N is the batch size, G the offset group count, R the RoI count, and (Ho, Wo) the output
size. `compute_statistics` returns the logged scalars "size" (mean offset length), "dilation" and
"off_map" (fraction of samples that are out of bounds).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.common import Window
from ..ops.geometry import compute_bin_grids, compute_tap_positions

Size = tuple[int, int]


def _compute_lengths(vectors: Tensor, dim: int) -> Tensor:
    return vectors.square().sum(dim).sqrt()  # Faster than `norm` over a dimension of size 2.


class ConvSampling(NamedTuple):
    """The offsets and geometry of one deformable convolution call, in input feature map pixels."""

    input_size: Size
    offset: Tensor  # [N, 2·G·taps, Ho, Wo]
    mask: Tensor | None  # [N, G·taps, Ho, Wo]
    kernel_size: Size
    stride: Size
    padding: Size
    dilation: Size

    def compute_positions(self) -> Tensor:
        """Return the sampling positions, as [N, Ho, Wo, G, taps, (y, x)]."""
        window = Window(self.kernel_size, self.stride, self.padding, self.dilation)
        return compute_tap_positions(self.offset, window)

    def compute_valid_mask(self) -> Tensor:
        """Return whether each sample overlaps the feature map, as [N, Ho, Wo, G, taps]."""
        positions = self.compute_positions()
        return ((positions > -1) & (positions < positions.new_tensor(self.input_size))).all(-1)

    def compute_effective_dilation(self) -> Tensor:
        """Return the mean distance between adjacent taps of a row or column, as [N, Ho, Wo]."""
        taps = self.compute_positions().unflatten(4, self.kernel_size)
        distances = [_compute_lengths(taps.diff(dim=dim), -1).flatten(3) for dim in (4, 5)]
        return torch.cat(distances, 3).mean(3)

    def compute_statistics(self) -> dict[str, float]:
        return dict(
            size=float(_compute_lengths(self.offset.unflatten(1, (-1, 2)), 2).mean()),
            dilation=float(self.compute_effective_dilation().mean()),
            off_map=float(1 - self.compute_valid_mask().float().mean()),
        )


class PoolSampling(NamedTuple):
    """The RoIs and bin offsets of one deformable RoI pooling call."""

    input_size: Size
    rois: Tensor  # [R, (batch index, x1, y1, x2, y2)]
    offset: Tensor  # [R, 2·G, bin rows, bin columns]
    spatial_scale: float
    gamma: float

    def compute_bin_centers(self, deformed: bool = True) -> Tensor:
        """Return the bin centers in the coordinates of `rois`, as [R, G, bins, (y, x)]."""
        offset = self.offset if deformed else torch.zeros_like(self.offset)
        scale = self.spatial_scale
        grids = compute_bin_grids(self.rois, offset, offset.shape[2:], scale, 1, self.gamma)
        return (grids.origin.transpose(2, 3) + 0.5) / scale

    def compute_statistics(self) -> dict[str, float]:
        """Return the statistics, in which "size" is a fraction of the RoI's size."""
        size = self.gamma * _compute_lengths(self.offset.unflatten(1, (-1, 2)), 2).mean()
        positions = self.compute_bin_centers() * self.spatial_scale - 0.5
        is_outside = (positions < -1) | (positions > positions.new_tensor(self.input_size))
        return dict(size=float(size), off_map=float(is_outside.any(-1).float().mean()))


class AttentionSampling(NamedTuple):
    """The reference points, offsets and weights of one deformable attention call.

    `reference` and `offset` broadcast to [batch, queries, heads, levels, points, (x, y)].
    """

    reference: Tensor  # Normalized to [0, 1].
    offset: Tensor  # In pixels of each level.
    level_sizes: Tensor  # [levels, 1, (W, H)]
    weights: Tensor

    def compute_locations(self) -> Tensor:
        """Return the sampling locations, normalized to [0, 1]."""
        return self.reference + self.offset / self.level_sizes

    def compute_statistics(self) -> dict[str, float]:
        positions = self.compute_locations() * self.level_sizes - 0.5
        is_outside = (positions <= -1) | (positions >= self.level_sizes)
        size = _compute_lengths(self.offset, -1).mean()
        return dict(size=float(size), off_map=float(is_outside.any(-1).float().mean()))


Sampling = ConvSampling | PoolSampling | AttentionSampling
