"""Argument validation, dtypes and memory formats that the operators share."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

type IntPair = int | Sequence[int]
type Argument = Tensor | list[int] | float | Window | PoolingOptions | None
type Gradients = Sequence[Tensor | None]
type CopyFunction = Callable[[Tensor, Tensor], Tensor]


class OperatorType(enum.StrEnum):
    """An operator type, whose value is the name of the forward function in each backend."""

    CONVOLUTION = "run_convolution"
    POOLING = "run_pooling"
    ATTENTION = "run_attention"
    AGGREGATION = "run_aggregation"


class Window(NamedTuple):
    """The regular sampling grid of a convolution. Each pair is (vertical, horizontal)."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    offset_scale: float = 1.0


class PoolingOptions(NamedTuple):
    output_size: tuple[int, ...]
    spatial_scale: float
    sampling_ratio: int
    gamma: float
    position_sensitive: bool


def to_int_pair(name: str, value: IntPair, minimum: int) -> list[int]:
    pair = list(value) if hasattr(value, "__len__") else [value, value]  # type: ignore[arg-type]
    pair = pair * 2 if len(pair) == 1 else pair
    if len(pair) != 2 or pair[0] < minimum or pair[1] < minimum:
        raise ValueError(f"{name} must be one or two integers of at least {minimum}, got {value!r}")
    return pair


def validate_tensors(
    input: Tensor,
    input_name: str,
    axes: str,
    optional: tuple[str, ...] = (),
    **others: Tensor | None,
) -> None:
    """Raise `ValueError` unless `input` is a 4-D float tensor, with `others` on its device."""
    shape, device = input.shape, input.device
    if len(shape) != 4 or not input.is_floating_point() or 0 in (shape[1], shape[2], shape[3]):
        raise ValueError(
            f"{input_name} must be a floating-point {axes} in which only the batch size may be 0, "
            f"got {input.dtype} {list(shape)}"
        )
    for name, tensor in others.items():
        if tensor is None and name in optional:
            continue
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {input_name} is on {device}")


BATCH_INDEX_ERROR = "RoI batch index is out of range; rois must be (batch index, x1, y1, x2, y2)"
SPATIAL_SHAPES_ERROR = "spatial_shapes must be positive, and its areas must sum to value.shape[1]"


def _can_read_values(tensor: Tensor) -> bool:
    """Return whether the host can read `tensor` without a GPU synchronization or a graph break."""
    return tensor.device.type in ("cpu", "mps") and not torch.compiler.is_compiling()


def validate_batch_indices(rois: Tensor, batch_size: int) -> Tensor:
    """Validate each RoI's batch index, and return `rois` with indices in [0, `batch_size`)."""
    if _can_read_values(rois):
        values = torch.func.debug_unwrap(rois[:, 0]).flatten().tolist()
        for position, value in enumerate(values):
            if not 0 <= value < batch_size or value % 1:
                raise ValueError(
                    f"RoI {position} has batch index {value:g}, but the batch size is "
                    f"{batch_size}; rois must be (batch index, x1, y1, x2, y2)"
                )
        return rois
    index = rois[:, :1].nan_to_num().clamp(0, max(batch_size - 1, 0)).floor()
    is_valid = torch.func.debug_unwrap((index == rois[:, :1]) & (batch_size > 0))
    torch._assert_async(is_valid.all(), BATCH_INDEX_ERROR)
    return torch.cat([index, rois[:, 1:]], 1)


def validate_spatial_shapes(spatial_shapes: Tensor, row_count: int) -> None:
    if not _can_read_values(spatial_shapes):
        is_valid = (spatial_shapes.prod(1).sum() == row_count) & (spatial_shapes > 0).all()
        torch._assert_async(is_valid, SPATIAL_SHAPES_ERROR)
        return
    shapes = torch.func.debug_unwrap(spatial_shapes).tolist()
    if sum(h * w for h, w in shapes) != row_count or min(map(min, shapes)) < 1:
        raise ValueError(f"{SPATIAL_SHAPES_ERROR}={row_count}, got {shapes}")


def compute_output_size(
    size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    height = (size[0] + 2 * padding[0] - dilation[0] * (kernel_size[0] - 1) - 1) // stride[0] + 1
    width = (size[1] + 2 * padding[1] - dilation[1] * (kernel_size[1] - 1) - 1) // stride[1] + 1
    if height < 1 or width < 1:
        raise ValueError(
            f"input size {list(size)} with padding={padding} is smaller than the kernel: "
            f"kernel_size={list(kernel_size)}, dilation={dilation}"
        )
    return [height, width]


def get_compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """Return the dtype for coordinates and sums: float64 if any tensor has it, otherwise float32.

    Half precision is insufficient: bfloat16 cannot distinguish 256 from 257.
    """
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def is_transformed() -> bool:
    """Return whether forward-mode autodiff or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def disable_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._DisableAutocast()


def get_memory_format(tensor: Tensor) -> torch.memory_format:
    is_channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
    return torch.channels_last if is_channels_last else torch.contiguous_format


def create_empty(
    shape: Sequence[int], like: Tensor, memory_format: torch.memory_format | None = None
) -> Tensor:
    """Allocate a tensor with the dtype, device and (by default) memory format of `like`."""
    memory_format = memory_format or get_memory_format(like)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def convert_layout(
    tensor: Tensor, dtype: torch.dtype, memory_format: torch.memory_format, copy: CopyFunction
) -> Tensor:
    """Return `tensor` as a dense tensor of `dtype` and `memory_format`, copying only if needed."""
    if tensor.dtype == dtype and tensor.is_contiguous(memory_format=memory_format):
        return tensor
    return copy(torch.empty_like(tensor, dtype=dtype, memory_format=memory_format), tensor)


def match_layout(tensor: Tensor, like: Tensor, copy: CopyFunction = Tensor.copy_) -> Tensor:
    """Return `tensor` with the dtype and memory format of `like`."""
    return convert_layout(tensor, like.dtype, get_memory_format(like), copy)
