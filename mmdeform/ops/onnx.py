"""The operators in standard ONNX: `DeformConv`, and `RoiAlign` with each shifted bin as a RoI."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

from .common import PoolingOptions
from .dispatch import Operator
from .geometry import compute_bin_grids, compute_roi_extent

type Attributes = dict[str, Any]


def _run_at_trace_time[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Mark `function` as `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_run_at_trace_time
def _is_in_onnx_export() -> bool:
    """Return whether an ONNX export is running.

    In the exporter's strict mode, Dynamo replaces a direct call of torch's function by False.
    """
    return torch.onnx.is_in_onnx_export()


def is_exporting() -> bool:
    # `is_in_onnx_export` imports modules on every call, so check for tracing first.
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return is_traced and _is_in_onnx_export()


def _require_deform_conv(opset_version: int | None) -> None:
    if opset_version is not None and opset_version < 19:
        raise ValueError(f"DeformConv requires opset_version 19 or newer, got {opset_version}")


@_run_at_trace_time
def _get_requested_opset() -> int | None:
    """Return `opset_version` of the running `torch.onnx.export`, which no API exposes."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.onnx", "export"):
            return frame.f_locals["opset_version"]
    return None


class _TracedConv(torch.autograd.Function):
    """A function that the TorchScript exporter records as one `DeformConv` node."""

    @staticmethod
    def forward(
        ctx: object, compute_output: Callable[..., Tensor], _: Attributes, *inputs: Tensor
    ) -> Tensor:
        return compute_output(*inputs)

    @staticmethod
    def symbolic(
        graph: GraphContext, _: object, attributes: Attributes, *inputs: torch.Value
    ) -> torch.Value:
        _require_deform_conv(graph.opset)
        return graph.op("DeformConv", *inputs, **{f"{k}_i": v for k, v in attributes.items()})


def export_conv(
    operator: Operator,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *steps: list[int],
) -> Tensor:
    kernel_size = [int(size) for size in weight.shape[2:]]
    attributes: Attributes = dict(
        strides=steps[0],
        pads=steps[1] * 2,
        dilations=steps[2],
        group=int(input.shape[1] // weight.shape[1]),
        offset_group=int(offset.shape[1] // (2 * kernel_size[0] * kernel_size[1])),
        kernel_shape=kernel_size,
    )
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    inputs = [input, weight, offset, bias, *([] if mask is None else [mask])]
    if torch.jit.is_tracing():

        def compute_output(
            x: Tensor, w: Tensor, d: Tensor, b: Tensor, m: Tensor | None = None
        ) -> Tensor:
            return operator((x, d, w, b, m), steps)

        return _TracedConv.apply(compute_output, attributes, *inputs)
    _require_deform_conv(_get_requested_opset())
    shape = offset.shape[0], weight.shape[0], *offset.shape[2:]
    return torch.onnx.ops.symbolic("DeformConv", inputs, attributes, dtype=input.dtype, shape=shape)


def _export_roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, size: Sequence[int], sampling_ratio: int
) -> Tensor:
    import torchvision  # noqa: F401  Registers `roi_align`.

    pooled = torch.ops.torchvision.roi_align(
        input, rois, spatial_scale, *size, sampling_ratio, True
    )
    # An empty RoI has no adaptive samples. OpenVINO returns their mean as NaN instead of 0.
    return pooled if sampling_ratio > 0 else pooled.masked_fill(pooled.isnan(), 0)


def export_pooling(
    input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
) -> Tensor:
    output_size, spatial_scale, sampling_ratio, gamma, position_sensitive = options
    bin_count = output_size[0] * output_size[1]
    if offset is None and not position_sensitive:
        return _export_roi_align(input, rois, spatial_scale, output_size, sampling_ratio)
    groups = 1 if offset is None else int(offset.shape[1]) // 2
    planes_per_group = bin_count if position_sensitive else 1
    depth, (height, width) = int(input.shape[1]) // (groups * planes_per_group), input.shape[2:]
    # The channels of each group (and bin) become a separate image, which the boxes then index.
    planes = input.reshape(-1, depth, planes_per_group, height, width).transpose(1, 2)
    plane = torch.arange(groups * bin_count, device=input.device) // (bin_count // planes_per_group)
    image = rois[:, :1] * (groups * planes_per_group) + plane
    grids = compute_bin_grids(rois, offset, output_size, spatial_scale, 1, gamma)
    center = grids.origin.transpose(2, 3) + 0.5
    # Slightly smaller, so that rounding cannot add a sample to a bin of integer size.
    radius = (
        compute_roi_extent(rois, spatial_scale)[1] / rois.new_tensor(output_size) * (0.5 - 2e-6)
    )
    radius = radius[:, None, None]
    corners = torch.cat([(center - radius).flip(3), (center + radius).flip(3)], 3)
    boxes = torch.cat([image.reshape(-1, 1), corners.reshape(-1, 4)], 1)
    images = planes.reshape(-1, depth, height, width)
    pooled = _export_roi_align(images, boxes, 1.0, (1, 1), sampling_ratio)
    pooled = pooled.reshape(-1, groups, bin_count, depth).transpose(2, 3)
    return pooled.reshape(-1, groups * depth, *output_size)


def trace_spatial_shapes(shapes: Sequence[Sequence[int | Tensor]], value: Tensor) -> Tensor:
    """Return `shapes` as a tensor. `torch.tensor` would freeze sizes that are being traced."""
    sizes = [torch.as_tensor(size).reshape(1) for shape in shapes for size in shape]
    return torch.cat(sizes).view(-1, 2).to(value.device)
