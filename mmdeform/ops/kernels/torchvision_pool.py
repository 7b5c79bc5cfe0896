"""Pooling with torchvision's RoIAlign, using each bin as a RoI, without host synchronization.

RoIAlign has no gradient for box coordinates. The derivative at a sample is the difference of the
two adjacent rows, so a bin's gradient is a signed sum of a few rows, which RoIAlign can pool.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import Gradients, PoolingOptions, get_compute_dtype, validate_batch_indices
from ..geometry import BinGrids, compute_bin_grids, compute_roi_extent

_MAX_COORDINATE = 1e6  # In pixels. This value is out of bounds, and fits in an int32.
type _Interval = tuple[Tensor, Tensor]


class _Axis(NamedTuple):
    """The samples of each bin on one axis. Fields broadcast to [RoIs, groups, bins]."""

    first: Tensor
    step: Tensor
    sample_count: Tensor  # Without the samples that are far out of bounds.
    sample_weight: Tensor  # NaN if a coordinate is not finite.

    def compute_interval(self, sampling_ratio: int) -> _Interval:
        """Return the start and the end of the box for which RoIAlign takes these samples."""
        length = self.sample_count * self.step
        if sampling_ratio <= 0:  # Rounding must not change RoIAlign's `ceil(length)` sample count.
            margin = 2 * torch.finfo(length.dtype).eps * (self.first.abs() + length + 1)
            count = self.sample_count.clamp(min=1)
            length = length.clamp(count - 1 + margin, count - margin)
        center = self.first + (self.sample_count - 1) / 2 * self.step + 0.5
        return center - length / 2, center + length / 2

    def iterate_pixel_pairs(self, sampling_ratio: int) -> Iterator[_Interval]:
        """Yield (low, high) pixel pairs whose value differences sum to the samples' total slope."""
        if sampling_ratio > 0:
            for i in range(sampling_ratio):
                pixel = (self.first + i * self.step).floor()
                yield pixel, pixel + 1
            return
        # Here `step <= 1` and `sample_count * (1 - step) < 1`. So every pixel from `low` to `high`
        # contains one sample, except that at most one pixel contains two.
        low = self.first.floor()
        high = (self.first + (self.sample_count - 1) * self.step).floor()
        yield low, high + 1
        preceding = ((self.first - low) / (1 - self.step).clamp(min=1e-12)).floor()
        repeated = (low + preceding.minimum(high - low)).where(
            high - low + 1 < self.sample_count, -1
        )
        yield repeated, repeated + 1


def _describe_axis(grids: BinGrids, axis: int, size: int, sampling_ratio: int) -> _Axis:
    first = grids.origin[:, :, axis]
    step, count = (field[:, axis, None, None] for field in (grids.step, grids.sample_count))
    sample_weight = 1 / count.clamp(min=1) + 0 * first + 0 * step
    if sampling_ratio <= 0:  # Skip samples far out of bounds, so that a huge box is cheap.
        skipped = ((-1 - first) / step - 1).nan_to_num(0, 0, 0).floor().clamp(min=0)
        skipped = skipped.where(count > 16, 0)
        first, count = first + skipped * step, (count - skipped).clamp(0, 2 * size + 16)
    fields = first, step, count.expand_as(first)
    first, step, count = (f.nan_to_num(0).clamp(-_MAX_COORDINATE, _MAX_COORDINATE) for f in fields)
    return _Axis(first, step, count, sample_weight)


class _Bins:
    """The bins of one pooling call, as RoIAlign boxes on a batch of images.

    Each image holds the channels of one offset group (and of one bin, if position-sensitive).
    """

    def __init__(
        self, input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
    ) -> None:
        output_size, spatial_scale, sampling_ratio, gamma, position_sensitive = options
        dtype, self.sampling_ratio = get_compute_dtype(input, rois, offset), sampling_ratio
        rois = validate_batch_indices(rois.to(dtype), len(input))
        offset = None if offset is None else offset.to(dtype)
        grids = compute_bin_grids(rois, offset, output_size, spatial_scale, sampling_ratio, gamma)
        _, groups, _, bin_count = grids.origin.shape
        self.planes = input.unflatten(
            1, (groups, -1, bin_count if position_sensitive else 1)
        ).transpose(2, 3)
        self.images = self.planes.to(dtype).flatten(0, 2).contiguous()
        self.axes = [
            _describe_axis(grids, axis, input.shape[2 + axis], sampling_ratio) for axis in range(2)
        ]
        plane = torch.arange(groups * self.planes.shape[2], device=input.device).view(groups, -1)
        self.image_index = (grids.batch_index[:, None, None] * plane.numel() + plane).to(dtype)
        self.intervals = [axis.compute_interval(sampling_ratio) for axis in self.axes]
        self.weights = [axis.sample_count * axis.sample_weight for axis in self.axes]
        self.shift_scale = gamma * compute_roi_extent(rois, spatial_scale)[1]

    def create_boxes(self, intervals: list[_Interval]) -> Tensor:
        (top, bottom), (left, right) = intervals
        return torch.stack([self.image_index.expand_as(top), left, top, right, bottom], 3).view(
            -1, 5
        )

    def compute_means(self, intervals: list[_Interval]) -> Tensor:
        """Return the mean over each box in `intervals`, as [RoIs, groups, bins, channels]."""
        boxes = self.create_boxes(intervals)
        pooled = torch.ops.torchvision.roi_align(
            self.images, boxes, 1.0, 1, 1, self.sampling_ratio, True
        )
        return pooled.view(*intervals[0][0].shape, self.images.shape[1])

    def compute_line_means(self, axis: int, pixel: Tensor) -> Tensor:
        """Return each bin's mean along row `pixel` (`axis` 0) or column `pixel` (`axis` 1)."""
        intervals, pixel = list(self.intervals), pixel.clamp(0, self.images.shape[2 + axis] - 1)
        intervals[axis] = (pixel + 0.5,) * 2 if self.sampling_ratio > 0 else (pixel, pixel + 1)
        return self.compute_means(intervals)


def run_pooling(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
) -> None:
    bins = _Bins(input, rois, offset, options)
    pooled = bins.compute_means(bins.intervals) * (bins.weights[0] * bins.weights[1])[..., None]
    output.copy_(pooled.mT.reshape(output.shape))


def run_pooling_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    options: PoolingOptions,
) -> Gradients:
    bins, grads_xy = _Bins(input, rois, offset, options), []
    grad = grad_output.to(bins.images.dtype).flatten(2).unflatten(1, (bins.planes.shape[1], -1)).mT
    for index in (1, 0) if needs_grad[2] else ():
        axis, slope = bins.axes[index], torch.zeros_like(grad)
        for low, high in axis.iterate_pixel_pairs(bins.sampling_ratio):
            slope += bins.compute_line_means(index, high) - bins.compute_line_means(index, low)
        factor = axis.sample_weight * (axis.sample_count > 0) * bins.weights[1 - index]
        grads_xy.append((slope * grad).sum(3) * factor * bins.shift_scale[:, index, None, None])
    grad = (grad * (bins.weights[0] * bins.weights[1])[..., None]).flatten(0, 2)[..., None, None]
    arguments = 1.0, 1, 1, *bins.images.shape, bins.sampling_ratio, True
    grad_images = torch.ops.torchvision._roi_align_backward(
        grad, bins.create_boxes(bins.intervals), *arguments
    )
    grad_input = grad_images.view(bins.planes.shape).transpose(2, 3).flatten(1, 3)
    return (
        grad_input,
        None,
        torch.stack(grads_xy, 2).flatten(1, 2).unflatten(2, options.output_size)
        if grads_xy
        else None,
    )
