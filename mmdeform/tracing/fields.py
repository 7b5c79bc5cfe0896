"""The theoretical receptive field of every submodule of a model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .bounds import AxisBounds, TracedField
from .model_state import preserve_model_state, run_dense_forward
from .rules import convolve_bounds
from .tracer import Tracer, collect_tensors

Pair = tuple[float, float]
_CONSTANT = "does not depend on the image"
_GEOMETRY_ATTRIBUTES = "kernel_size", "stride", "padding", "dilation"


@dataclasses.dataclass(frozen=True)
class ReceptiveField:
    """A module's receptive field, as (height, width) pairs in input pixels.

    Attributes:
        size: size of the largest field of an output cell, including gaps and padding.
        stride: distance between the fields of adjacent cells.
        start: center of the field of the first cell.
        shape: shape of the output tensor.
        is_global: whether a global operator precedes the output. `size` is then the input size.
        deformable_layers: deformable layers up to and including this module, at zero offset.
        unknown: the reason why `size`, `stride` and `start` are None.
        parts: the field of each output tensor of each call. The other attributes describe the
            largest of them.
    """

    size: tuple[int, int] | None = None
    stride: Pair | None = None
    start: Pair | None = None
    shape: tuple[int, ...] = ()
    is_global: bool = False
    deformable_layers: tuple[str, ...] = ()
    unknown: str | None = None
    parts: tuple["ReceptiveField", ...] = dataclasses.field(default=(), repr=False)
    bounds: tuple[AxisBounds, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def deformable(self) -> bool:
        """Whether the actual field depends on the image content."""
        return bool(self.deformable_layers)

    @property
    def is_feature_map(self) -> bool:
        """Whether the output is [N, C, H, W], with H and W along the axes of the image."""
        return len(self.shape) == 4 and [bounds.dim for bounds in self.bounds] == [-2, -1]

    @property
    def origin(self) -> Pair:
        """The (y, x) position of the first cell. Unlike `start`, it ignores asymmetric branches."""
        return self.bounds[0].origin, self.bounds[1].origin

    def get_extents(self, axis: int) -> Tensor:
        """Return the (first, last) input pixel of each row (`axis=0`) or column (`axis=1`)."""
        bounds = self.bounds[axis]
        extents = bounds.values.movedim(axis - 2, 1).flatten(2).amin(2).T * torch.tensor([1, -1])
        if bounds.is_global:
            extents = torch.tensor([0.0, bounds.image_size - 1])
        return extents.expand(self.shape[axis - 2], 2)

    def get_cell_centers(self, cells: Tensor) -> Tensor:
        """Return the (y, x) input pixel of each (row, column) in `cells`."""
        return (torch.tensor(self.origin) + cells * torch.tensor(self.stride)).float()

    def find_nearest_cells(self, points: Tensor) -> Tensor:
        """Return the (row, column) of the cell nearest to each (y, x) input pixel in `points`."""
        cells = (points - torch.tensor(self.origin)) / torch.tensor(self.stride) + 0.5
        max_cell = torch.tensor(self.shape[-2:]) - 1
        return cells.nan_to_num().floor().clamp(torch.zeros(2), max_cell).long()

    def cell_at(self, y: float, x: float) -> tuple[int, int]:
        """Return the (row, column) of the cell whose center is nearest to pixel (`y`, `x`)."""
        row, column = self.find_nearest_cells(torch.tensor([y, x])).tolist()
        return row, column

    def to_dict(self) -> dict[str, object]:
        """Return the attributes that `mmdeform inspect --json` prints."""
        names = "size", "stride", "start", "shape", "is_global", "deformable", "unknown"
        content = {name: getattr(self, name) for name in names}
        if len(self.parts) > 1:
            content["parts"] = [part.to_dict() for part in self.parts]
        return content


def receptive_fields(module: nn.Module, input_shape: Sequence[int]) -> dict[str, ReceptiveField]:
    """Return the field of each submodule by name. The key of `module` itself is "".

    `module` runs once, in evaluation mode, on zeros of `input_shape`: (C, H, W) or (N, C, H, W).
    For an mmdet detector, only the backbone, the neck and the dense head run.
    """
    if len(input_shape) not in (3, 4) or min(input_shape) < 1:
        raise ValueError(f"input_shape must be (C, H, W) or (N, C, H, W), got {input_shape}")
    parameter = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
    image = parameter.new_zeros((1, *input_shape)[-4:])
    tracer = Tracer(image)
    fields: dict[nn.Module, list[ReceptiveField]] = {}

    def measure_outputs(output: object) -> list[ReceptiveField]:
        return [_measure_field(tracer.get_field(t), (*t.shape,)) for t in collect_tensors(output)]

    def enter_module(name: str, layer: nn.Module, args: object) -> None:
        tracer.module_stack.append(name)

    def exit_module(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        name = tracer.module_stack.pop()
        with _disable_current_modes():
            if args and all(hasattr(layer, a) for a in ("deform_groups", *_GEOMETRY_ATTRIBUTES)):
                _trace_deformable_layer(tracer, name, layer, args[0], output)
            fields.setdefault(layer, []).extend(measure_outputs(output))

    with contextlib.ExitStack() as stack, preserve_model_state(module), torch.no_grad():
        for name, layer in module.named_modules():
            pre_hook = functools.partial(enter_module, name)
            stack.enter_context(layer.register_forward_pre_hook(pre_hook))
            stack.enter_context(layer.register_forward_hook(exit_module))
        with tracer:
            output = run_dense_forward(module, image)
    fields[module] = measure_outputs(output)
    layers = module.named_modules(remove_duplicate=False)
    return {name: _select_largest_field(fields.get(layer, [])) for name, layer in layers}


def _trace_deformable_layer(
    tracer: Tracer, name: str, layer: nn.Module, input: Tensor, output: Tensor
) -> None:
    """Set the field of `output` from the geometry of `layer`, unless a rule has set the field.

    Compiled mmcv's kernels bypass the dispatcher, and DCNv3/v4 have no rule.
    """
    if not isinstance(output, Tensor) or (field := tracer.get_field(input)) is None:
        return
    if (traced := tracer.get_field(output)) and traced.bounds and name in traced.deformable_layers:
        return
    geometry = [getattr(layer, attribute) for attribute in _GEOMETRY_ATTRIBUTES]
    bounds = tuple(convolve_bounds(axis, output.shape[2:], *geometry) for axis in field.bounds)
    layers = tuple(dict.fromkeys([*field.deformable_layers, name]))
    tracer.set_field(output, TracedField(bounds, field.unknown, layers))


def _measure_field(field: TracedField | None, shape: tuple[int, ...]) -> ReceptiveField:
    """Return the size, stride and start of the traced `field` of a tensor of `shape`."""
    field = field or TracedField(unknown=_CONSTANT)
    bounds, layers = field.bounds, field.deformable_layers
    if field.unknown:
        return ReceptiveField(shape=shape, deformable_layers=layers, unknown=field.unknown)
    if len(shape) == 4:  # The field of a cell is the union of the fields of its channels.
        cell_bounds = tuple(axis.reduce_dims([-3]) for axis in bounds)
        bounds = cell_bounds if [axis.dim for axis in cell_bounds] == [-2, -1] else bounds
    measurements = [_measure_axis(axis) for axis in bounds]
    if None in measurements:
        return ReceptiveField(shape=shape, unknown=_CONSTANT)
    size, stride, start = zip(*measurements)
    is_global = any(axis.is_global for axis in bounds)
    return ReceptiveField(size, stride, start, shape, is_global, layers, bounds=bounds)


def _measure_axis(bounds: AxisBounds) -> tuple[int, float, float] | None:
    """Return (size, stride, start) along one axis, or None if every field in `bounds` is empty."""
    first, last = bounds.values[0].flatten(), -bounds.values[1].flatten()
    nonempty_indices = first.isfinite().nonzero()[:, 0]
    if len(nonempty_indices):
        # Leading fields can be empty, for example after a transposed convolution with gaps.
        index = int(nonempty_indices[0])
        skipped_count = index if bounds.dim and bounds.values.shape[bounds.dim] == len(first) else 0
        start = float(first[index] + last[index]) / 2 - skipped_count * bounds.stride
    elif bounds.is_global:
        start = (bounds.image_size - 1) / 2
    else:
        return None
    size = bounds.image_size if bounds.is_global else round(float((last - first).max())) + 1
    return size, _round_near_integer(bounds.stride), _round_near_integer(start)


def _round_near_integer(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-6 else value


def _select_largest_field(parts: list[ReceptiveField]) -> ReceptiveField:
    candidates = [part for part in parts if part.unknown != _CONSTANT] or parts
    if not candidates:
        return ReceptiveField(unknown="did not run")
    largest = max(reversed(candidates), key=lambda part: math.prod(part.size or [math.inf]))
    return dataclasses.replace(largest, parts=tuple(parts))
