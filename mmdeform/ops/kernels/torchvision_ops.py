"""The backend for devices with no Triton: torchvision's kernels and torch's `grid_sample`."""

import torchvision
from torch import Tensor
from torch.nn.functional import grid_sample

from ..common import Window, get_compute_dtype, validate_spatial_shapes
from .portable import create_kernels, run_aggregation, run_aggregation_backward
from .torchvision_pool import run_pooling, run_pooling_backward

__all__ = [
    "run_aggregation",
    "run_aggregation_backward",
    "run_attention",
    "run_attention_backward",
    "run_convolution",
    "run_convolution_backward",
    "run_pooling",
    "run_pooling_backward",
]


def _compute_convolution(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> Tensor:
    dtype = get_compute_dtype(input, offset, weight, bias, mask)
    *tensors, mask = (t if t is None else t.to(dtype) for t in (input, offset, weight, bias, mask))
    output = torchvision.ops.deform_conv2d(*tensors, *window[1:4], mask=mask)
    # torchvision reads 0 at an infinite offset, which would hide diverged training.
    return (output + 0 * offset.detach().abs().amax(1, keepdim=True)).to(input.dtype)


def _compute_attention(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    validate_spatial_shapes(shapes, value.shape[1])
    dtype, sizes = get_compute_dtype(value, locations, weights), shapes.tolist()
    levels = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in sizes], 2)
    grids = (2 * locations.to(dtype) - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    # `grid_sample` reads 0 at a location that is not finite.
    weights = (weights + 0 * locations.detach().sum(5)).transpose(1, 2).flatten(0, 1)
    total = sum(
        (grid_sample(level.unflatten(2, size), grid, align_corners=False) * weight[:, None]).sum(3)
        for level, size, grid, weight in zip(levels, sizes, grids, weights.unbind(2))
    )
    batch_size, _, heads, depth = value.shape
    return total.reshape(batch_size, heads * depth, locations.shape[1]).mT.to(value.dtype)  # type: ignore[union-attr]


run_convolution, run_convolution_backward = create_kernels(_compute_convolution)
run_attention, run_attention_backward = create_kernels(_compute_attention)
