"""The first and last input pixel on which each element of a tensor depends.

Bounds are not clipped to the image, so border cells and interior cells have equal field sizes.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .windows import Window

_TOLERANCE = 1e-6


@dataclass(frozen=True)
class AxisBounds:
    """The bounds of one tensor along one image axis.

    `values` is [2, *tensor.shape], with size 1 in each dimension along which it is constant. It
    stores (first, -last), so that a union is a minimum and an empty field is infinity.
    """

    values: Tensor
    dim: int | None  # The negative tensor dimension that corresponds to this axis, if any.
    stride: float
    image_size: int
    is_global: bool = False  # Whether a global operator adds a dependence on every pixel.
    # Position of index 0. Unlike the field's center, it is not shifted by an asymmetric branch.
    origin: float = 0

    @classmethod
    def from_image(cls, shape: Sequence[int], dim: int) -> "AxisBounds":
        pixels = torch.arange(shape[dim], dtype=torch.float32).view(-1, *[1] * (-dim - 1))
        return cls(torch.stack([pixels, -pixels]), dim, 1, shape[dim]).expand_rank(len(shape))

    def expand_rank(self, rank: int) -> "AxisBounds":
        """Return the bounds of the tensor broadcast to `rank` dimensions."""
        leading_dims = [1] * (rank + 1 - self.values.dim())
        return replace(self, values=self.values.reshape(2, *leading_dims, *self.values.shape[1:]))

    def reduce_dims(self, dims: Iterable[int]) -> "AxisBounds":
        """Return the bounds after an operator that combines all elements along `dims`."""
        varying_dims = [dim for dim in dims if self.values.shape[dim] > 1]
        if not varying_dims:
            return self
        values = self.values.amin(varying_dims, keepdim=True)
        margin = 2 * abs(self.stride)  # A strided layer may skip the last pixels.
        if values[0].max() < margin and -values[1].max() >= self.image_size - margin:
            return replace(self, values=torch.full_like(values, math.inf), is_global=True)
        # Reducing the channels of a space-to-depth output gives a feature map with a larger stride.
        if self.dim is None:
            return self.replace_values(list(values))
        return replace(self, values=values)

    def apply_window(self, dim: int, window: Window) -> "AxisBounds":
        """Return the bounds of an output whose element `i` along `dim` reads `window.indices[i]`.

        Out-of-range indices are padding, whose bounds are extrapolated periodically.
        """
        indices, valid_mask, scale = window
        size = self.values.shape[dim]
        values, is_inside = self.values.movedim(dim, -1), (indices >= 0) & (indices < size)
        if dim == self.dim:
            period = self._find_period(values)
            wrapped = size - 1 - (size - 1 - indices) % period
            wrapped = indices.where(is_inside, torch.where(indices < 0, indices % period, wrapped))
            sign = torch.tensor([1, -1]).view(2, *[1] * values.dim())
            gathered = values[..., wrapped] + sign * ((indices - wrapped) * self.stride)
        elif size == 1:
            return self
        else:
            gathered = values[..., indices.clamp(0, size - 1)]
            valid_mask = is_inside if valid_mask is None else valid_mask & is_inside
        positions = indices.double()
        if valid_mask is not None:
            gathered = gathered.where(valid_mask, math.inf)
            positions = positions.where(valid_mask, math.nan)
        result = replace(self, values=gathered.amin(-1).movedim(-1, dim))
        if dim != self.dim:
            return result
        shift = float((positions.nanmean(1) - scale * torch.arange(len(indices))).nanmean())
        return replace(result, stride=self.stride * scale, origin=self.origin + shift * self.stride)

    def _find_period(self, values: Tensor) -> int:
        """Return the period of `values` in its last dimension (above 1 after upsampling)."""
        for period in range(1, values.shape[-1]):
            steps = values[..., period:] - values[..., :-period]
            error = (steps.abs() - period * abs(self.stride)).abs()
            if not (error > _TOLERANCE).any():  # Two empty fields give NaN, which passes.
                return period
        return 1

    def measure_first_element(self) -> tuple[float, float]:
        """Return the center and size of the field of element 0, or (NaN, inf) if it is empty."""
        first, negated_last = self.values.flatten(1)[:, 0].tolist()
        return (first - negated_last) / 2, abs(first + negated_last) + 1

    def rearrange_elements(
        self, shape: Sequence[int], rearrange: Callable[[Tensor], Tensor]
    ) -> "AxisBounds":
        """Return the bounds after `rearrange`, which copies elements of a tensor of `shape`."""
        return self.replace_values([rearrange(bound.expand(*shape)) for bound in self.values])

    def replace_values(self, full_values: Sequence[Tensor]) -> "AxisBounds":
        """Return bounds with `full_values` (first, -last), which determine `dim` and `stride`."""
        first, last = torch.broadcast_tensors(*map(_collapse_constant_dims, full_values))
        values = torch.stack([first, last])
        varying_dims = [dim for dim in range(-first.dim(), 0) if first.shape[dim] > 1]
        if len(varying_dims) != 1:
            has_same_rank = not varying_dims and first.dim() == self.values.dim() - 1
            keeps_dim = has_same_rank and self.dim and full_values[0].shape[self.dim] == 1
            return replace(self, values=values, dim=self.dim if keeps_dim else None)
        stride = _infer_stride(values.flatten(1)) or self.stride
        result = replace(self, values=values, dim=varying_dims[0], stride=stride)
        shift = result.measure_first_element()[0] - self.measure_first_element()[0]
        return replace(result, origin=self.origin + (shift if math.isfinite(shift) else 0))


def _collapse_constant_dims(tensor: Tensor) -> Tensor:
    """Narrow `tensor` to size 1 in each dimension along which it is constant."""
    for dim in range(tensor.dim()):
        if tensor.stride(dim) == 0 and tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, 1)
    for dim in range(tensor.dim()):
        if tensor.shape[dim] > 1 and (tensor == tensor.narrow(dim, 0, 1)).all():
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _infer_stride(values: Tensor) -> float | None:
    """Return the mean step between the columns of `values`, or None if the steps are aperiodic."""
    values = values[:, values[0].isfinite()]
    for period in range(1, values.shape[1] // 2 + 1):
        steps = (values[:, period:] - values[:, :-period]) * torch.tensor([[1], [-1]])
        if steps.max() == steps.min():
            return float(steps.max()) / period
    return None


def merge_bounds(branches: Sequence[AxisBounds]) -> AxisBounds:
    """Return the elementwise union of `branches`, with the highest-resolution branch's stride."""
    rank = max(branch.values.dim() for branch in branches) - 1
    branches = [branch.expand_rank(rank) for branch in branches]
    finest = max(branches, key=lambda b: (b.values.numel(), -b.measure_first_element()[1]))
    values = functools.reduce(torch.minimum, (branch.values for branch in branches))
    return replace(finest, values=values, is_global=any(branch.is_global for branch in branches))


@dataclass(frozen=True)
class TracedField:
    """The (y, x) `bounds` of a tensor. If tracing failed, `unknown` contains the reason."""

    bounds: tuple[AxisBounds, ...] = ()
    unknown: str | None = None
    deformable_layers: tuple[str, ...] = ()  # Those on a path from the image to the tensor.
