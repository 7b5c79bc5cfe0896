"""Random operands for the operator benchmarks. Zero offsets would inflate cache hit rates."""

from typing import NamedTuple

import torch
from torch import Tensor

OFFSET_STD = 2.0  # In feature pixels.


class ConvLayer(NamedTuple):
    """A 3×3 layer whose padding equals its dilation."""

    shape: tuple[int, int, int, int]
    offset_groups: int = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    modulated: bool = False
    filters: int | None = None

    def format_name(self) -> str:
        defaults = self._field_defaults
        options = [f"{k}={v}" for k, v in self._asdict().items() if v != defaults.get(k, v)]
        return ", ".join([format_shape(self.shape), *options])


def format_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def to_leaves(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


def create_conv_operands(
    layer: ConvLayer,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Tensor | None]:
    """Return the input, the offset, the weight and the mask."""
    batch_size, channels, height, width = layer.shape
    size = (height - 1) // layer.stride + 1, (width - 1) // layer.stride + 1
    tensors = (
        torch.randn(layer.shape),
        OFFSET_STD * torch.randn(batch_size, 18 * layer.offset_groups, *size),
        torch.randn(layer.filters or channels, channels // layer.groups, 3, 3) / 50,
        torch.rand(batch_size, 9 * layer.offset_groups, *size),
    )
    leaves = to_leaves(dtype, *(t.contiguous(memory_format=memory_format) for t in tensors))
    return [*leaves[:3], leaves[3] if layer.modulated else None]


def create_attention_operands(
    image_size: tuple[int, int],
    batch_size: int,
    query_count: int | None,
    heads: int = 8,
    depth: int = 32,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """Return value, shapes, locations and weights. `query_count=None` uses a query per pixel."""
    sizes = [[-(-length // stride) for length in image_size] for stride in (8, 16, 32, 64)]
    shapes = torch.tensor(sizes)
    pixels = [
        (torch.cartesian_prod(*map(torch.arange, size)).flip(1) + 0.5) / shape.flip(0)
        for size, shape in zip(sizes, shapes)
    ]
    centers = torch.rand(query_count, 2) if query_count else torch.cat(pixels)
    offset = torch.randn(batch_size, len(centers), heads, 4, 4, 2) / shapes.flip(1)[:, None]
    value, locations, weights = to_leaves(
        dtype,
        torch.randn(batch_size, sum(h * w for h, w in sizes), heads, depth),
        centers[:, None, None, None] + OFFSET_STD * offset,
        torch.randn(*offset.shape[:3], 16).softmax(3).unflatten(3, (4, 4)),
    )
    return [value, shapes, locations, weights]


def create_aggregation_operands(
    shape: tuple[int, ...], groups: int, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    offset = OFFSET_STD * torch.randn(*shape[:3], 18 * groups)
    return to_leaves(dtype, torch.randn(shape), offset, torch.rand(*shape[:3], 9 * groups))


def create_pooling_operands(
    shape: tuple[int, ...],
    stride: int,
    roi_count: int,
    offset_groups: int,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor | None]:
    """Return the input, RoIs of 2 to 22 feature pixels on each side, and offsets for 7×7 bins."""
    centers = torch.rand(roi_count, 2) * torch.tensor(shape[:1:-1])
    sizes = 2 + 20 * torch.rand(roi_count, 2)
    boxes = stride * torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
    rois = torch.cat([torch.arange(roi_count)[:, None] * shape[0] // roi_count, boxes], 1)
    input, offset = to_leaves(
        dtype, torch.randn(shape), torch.randn(roi_count, 2 * offset_groups, 7, 7)
    )
    return [input, rois, offset if offset_groups else None]
