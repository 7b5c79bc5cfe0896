"""Multi-scale deformable attention (Zhu et al. 2021)."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import onnx
from .common import OperatorType, validate_spatial_shapes, validate_tensors
from .dispatch import Operator, is_eager


def deform_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return each query's weighted sum of bilinear samples of `value`, in mmcv's layout.

    N is the batch size, H × W the size of a level, and d the number of channels per head.

    Args:
        value: [N, Σ H·W, heads, d], the flattened and concatenated levels.
        spatial_shapes: [levels, (H, W)].
        sampling_locations: [N, queries, heads, levels, points, (x, y)], normalized to [0, 1].
        attention_weights: [N, queries, heads, levels, points].

    Returns:
        [N, queries, heads·d].
    """
    locations, weights = sampling_locations, attention_weights
    validate_tensors(
        value, "value", "[batch, pixels, heads, channels]", locations=locations, weights=weights
    )
    shapes = convert_spatial_shapes(spatial_shapes, value)
    (batch_size, _, heads, _), levels, actual = value.shape, shapes.shape[0], locations.shape
    if len(actual) != 6 or (actual[0], actual[2], actual[3], actual[5]) != (
        batch_size,
        heads,
        levels,
        2,
    ):
        raise ValueError(
            f"sampling_locations must be [{batch_size}, queries, {heads}, {levels}, points, 2], "
            f"got {list(actual)}"
        )
    if weights.shape != actual[:5]:
        raise ValueError(f"attention_weights must be {list(actual[:5])}, got {list(weights.shape)}")
    if onnx.is_exporting():  # Every runtime supports the definition's gathers and products.
        return _operator.compute_definition(value, shapes, locations, weights)
    return _operator((value, shapes, locations, weights), ())


def _validate_shapes_tensor(shapes: Tensor) -> Tensor:
    if shapes.dim() != 2 or shapes.shape[1] != 2 or shapes.is_floating_point():
        raise ValueError(
            f"spatial_shapes must be integers, [levels, (H, W)], got {shapes.dtype} "
            f"{list(shapes.shape)}"
        )
    return shapes


def convert_spatial_shapes(shapes: Tensor | Sequence[Sequence[int]], value: Tensor) -> Tensor:
    """Return `shapes` as an integer tensor on the device of `value`."""
    if isinstance(shapes, Tensor):
        if _validate_shapes_tensor(shapes).device == value.device:
            return shapes
        if not (shapes.is_cpu and is_eager(value)):
            return shapes.to(value.device)
        shapes = shapes.tolist()
    if torch.jit.is_tracing():
        return onnx.trace_spatial_shapes(shapes, value)
    if not is_eager(value):
        return _validate_shapes_tensor(torch.tensor(shapes, device=value.device))
    return _upload_spatial_shapes(tuple(map(tuple, shapes)), value.shape[1], value.device)


@functools.lru_cache(maxsize=4096)
def _upload_spatial_shapes(
    shapes: tuple[tuple[int, ...], ...], row_count: int, device: torch.device
) -> Tensor:
    """Validate `shapes` and copy it to `device`. Cached, because a GPU copy blocks the host."""
    with torch.inference_mode(False):  # A later call may save the result for its backward pass.
        tensor = _validate_shapes_tensor(torch.tensor(shapes, device="cpu"))
        validate_spatial_shapes(tensor, row_count)
        return tensor.to(device)


def _create_output(
    value: Tensor, spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    batch_size, _, heads, depth = value.shape
    return value.new_empty((batch_size, attention_weights.shape[1], heads * depth))


def _count_flops(value: torch.Size, _: object, locations: torch.Size, *__: object) -> int:
    return math.prod(locations) * value[3]  # One multiply-add per point and channel.


_operator = Operator("deform_attention", OperatorType.ATTENTION, _create_output)
_operator.register_flops(_count_flops, factors=(1, 0, 2, 2))
