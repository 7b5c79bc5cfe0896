"""Propagation rules for PyTorch's operators. An operator with no rule gives an unknown field."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from . import windows
from .bounds import AxisBounds, merge_bounds


class UnsupportedOperation(Exception):
    """An exception for an unsupported operator call. Its message follows "no rule for OPERATOR"."""


@dataclass
class OperatorCall:
    """One output of one operator call, with the bounds of its arguments along one image axis."""

    op: OpOverload
    name: str
    arguments: dict[str, Any]
    output: Tensor
    output_index: int
    bounds_by_id: Mapping[int, AxisBounds]  # Only for tensors that depend on the image.

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def input(self) -> Tensor:
        return next(iter(self.arguments.values()))

    def get_bounds(self, value: object) -> AxisBounds | None:
        return self.bounds_by_id.get(id(value))

    def collect_bounds(self, names: Sequence[str] | None = None) -> list[AxisBounds]:
        """Return the bounds of the arguments in `names` (default: all) that depend on the image."""
        values = (value for name, value in self.arguments.items() if names is None or name in names)
        return [bounds for value in values if (bounds := self.get_bounds(value))]

    def get_input_bounds(self, ignored: Sequence[str] = ()) -> AxisBounds:
        """Return the bounds of the first argument.

        Raise `UnsupportedOperation` if the first argument has no bounds, or if another argument
        that is not in `ignored` depends on the image.
        """
        bounds = self.get_bounds(self.input)
        if bounds is None or len(self.collect_bounds()) - len(self.collect_bounds(ignored)) > 1:
            raise UnsupportedOperation("with weights or indices that depend on the image")
        return bounds

    def normalize_dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """Return `dims` as negative dimensions of `input`. None and [] select all dimensions."""
        rank = self.input.dim()
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        return [dim % rank - rank for dim in dims] if rank else []

    def get_pair(self, name: str, default: Sequence[int] = (1,)) -> Sequence[int]:
        value = self.arguments.get(name) or default
        return [value, value] if isinstance(value, int) else [value[0], value[-1]]


Rule = Callable[[OperatorCall], AxisBounds]
_RULES: dict[str, Rule] = {}


def _register_rule(operator_names: str) -> Callable[[Rule], Rule]:
    def register_function(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operator_names.split(), rule))
        return rule

    return register_function


def get_rule(op: OpOverload, name: str) -> Rule | None:
    return _trace_elementwise if torch.Tag.pointwise in op.tags else _RULES.get(name)


@_register_rule(
    "_to_copy clone copy detach alias lift_fresh native_dropout _prelu_kernel hardswish hardtanh "
    "hardsigmoid leaky_relu elu celu gelu silu mish softplus threshold log_sigmoid_forward "
    "rrelu_with_noise masked_fill floor_divide hardshrink softshrink"
)
def _trace_elementwise(call: OperatorCall) -> AxisBounds:
    if call.name in ("add", "masked_fill"):
        _reject_attention_masks(call, "self", "other", "value")
    return merge_bounds(call.collect_bounds()).expand_rank(call.output.dim())


def _reject_attention_masks(call: OperatorCall, *names: str) -> None:
    """Raise `UnsupportedOperation` if an argument in `names` is a constant attention mask.

    An attention mask contains values of at most -100, which remove dependencies.
    """
    for value in (call.arguments.get(name) for name in names):
        if value is not None and not call.get_bounds(value):
            values = torch.as_tensor(value)
            if (values <= -100).any() and (call.name == "masked_fill" or (values > -10).any()):
                raise UnsupportedOperation("with an attention mask")


def _apply_windows(bounds: AxisBounds, windows_by_dim: Sequence[windows.Window]) -> AxisBounds:
    """Apply `windows_by_dim` to the last dimensions of `bounds`."""
    for dim, window in enumerate(windows_by_dim, -len(windows_by_dim)):
        bounds = bounds.apply_window(dim, window)
    return bounds


def convolve_bounds(
    bounds: AxisBounds,
    output_size: Sequence[int],
    *geometry: Sequence[int],
    transposed: bool = False,
) -> AxisBounds:
    """Return the bounds after a convolution. `geometry` is (kernel, stride, padding, dilation)."""
    create = windows.create_transposed_window if transposed else windows.create_sliding_window
    geometry = tuple(list(values) * (len(output_size) // len(values)) for values in geometry)
    bounds = bounds.reduce_dims([-len(output_size) - 1])
    return _apply_windows(bounds, [create(*args) for args in zip(output_size, *geometry)])


@_register_rule("convolution")
def _trace_convolution(call: OperatorCall) -> AxisBounds:
    geometry = call["weight"].shape[2:], call["stride"], call["padding"], call["dilation"]
    return convolve_bounds(
        call.get_input_bounds(), call.output.shape[2:], *geometry, transposed=call["transposed"]
    )


@_register_rule("deform_conv2d")
def _trace_deformable_convolution(call: OperatorCall) -> AxisBounds:
    """Return the bounds of `call`, mmdeform's or torchvision's `deform_conv2d`, at zero offset."""
    if "stride" in call.arguments:
        geometry = [call["stride"], call["padding"], call["dilation"]]
    else:
        geometry = [[call[f"{n}_h"], call[f"{n}_w"]] for n in ("stride", "pad", "dilation")]
    bounds = call.get_input_bounds(ignored=["offset", "mask"])
    return convolve_bounds(bounds, call.output.shape[2:], call["weight"].shape[2:], *geometry)


@_register_rule("max_pool2d_with_indices max_pool2d avg_pool2d")
def _trace_pooling(call: OperatorCall) -> AxisBounds:
    kernel = call.get_pair("kernel_size")
    stride, padding = call.get_pair("stride", kernel), call.get_pair("padding", [0])
    axes = zip(call.output.shape[-2:], kernel, stride, padding, call.get_pair("dilation"))
    axis_windows = [windows.create_sliding_window(*axis) for axis in axes]
    return _apply_windows(call.get_input_bounds(), axis_windows)


@_register_rule("_adaptive_avg_pool2d adaptive_max_pool2d")
def _trace_adaptive_pooling(call: OperatorCall) -> AxisBounds:
    bounds = call.get_input_bounds().reduce_dims(d for d in (-2, -1) if call.output.shape[d] == 1)
    axes = zip(call.output.shape[-2:], call.input.shape[-2:])
    return _apply_windows(bounds, [windows.create_adaptive_window(*axis) for axis in axes])


@_register_rule(
    "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d"
)
def _trace_interpolation(call: OperatorCall) -> AxisBounds:
    scales = [call.arguments.get(name) for name in ("scales_h", "scales_w")]
    scales = call.arguments.get("scale_factors") or scales
    axes = zip(call.output.shape[-2:], call.input.shape[-2:], scales)
    if "nearest" in call.name:
        axis_windows = [windows.create_nearest_window(*axis, "exact" in call.name) for axis in axes]
    else:
        options = call["align_corners"], 2 if "cubic" in call.name else 1
        axis_windows = [windows.create_interpolation_window(*axis, *options) for axis in axes]
    return _apply_windows(call.get_input_bounds(), axis_windows)


@_register_rule("constant_pad_nd reflection_pad2d replication_pad2d")
def _trace_padding(call: OperatorCall) -> AxisBounds:
    leading_padding = (call.arguments.get("pad") or call["padding"])[::2]
    axis_windows = [
        windows.create_sliding_window(size, 1, 1, padding, 1)
        for size, padding in zip(reversed(call.output.shape), leading_padding)
    ]
    return _apply_windows(call.get_input_bounds(), axis_windows[::-1])


@_register_rule(
    "view _unsafe_view permute transpose t squeeze unsqueeze expand slice select split "
    "split_with_sizes unsafe_split unbind flip roll repeat unfold index index_select "
    "pixel_shuffle pixel_unshuffle channel_shuffle"
)
def _trace_rearrangement(call: OperatorCall) -> AxisBounds:
    bounds = call.get_input_bounds()
    if any(call.get_bounds(index) for index in call.arguments.get("indices", ())):
        raise UnsupportedOperation("with indices that depend on the image")
    kwargs = dict(list(call.arguments.items())[1:])

    def apply_operator(bound: Tensor) -> Tensor:
        if "view" in call.name:
            return bound.reshape(call.output.shape)
        op = getattr(getattr(torch.ops.aten, call.name), call.op._overloadname)
        output = op(bound, **tree_map_only(Tensor, Tensor.cpu, kwargs))
        return output if isinstance(output, Tensor) else output[call.output_index]

    return bounds.rearrange_elements(call.input.shape, apply_operator)


@_register_rule("as_strided")
def _trace_as_strided(call: OperatorCall) -> AxisBounds:
    """Return the input bounds of `call`. Raise `UnsupportedOperation` if it reorders elements.

    PyTorch calls `as_strided` to keep a pooled 1×1 feature map in channels-last format.
    """
    dims = zip(call.input.shape, call.input.stride(), call.output.stride())
    if call.input.shape != call.output.shape or any(n > 1 and a != b for n, a, b in dims):
        raise UnsupportedOperation("that reorders memory")
    return call.get_input_bounds()


@_register_rule("cat stack")
def _trace_concatenation(call: OperatorCall) -> AxisBounds:
    rank = call.output.dim()
    dim = call["dim"] % rank - rank
    inputs = [(tensor, call.get_bounds(tensor)) for tensor in call.input if tensor.numel()]
    if call.name == "stack":
        inputs = [
            (t.unsqueeze(dim), b and b.rearrange_elements(t.shape, lambda x: x.unsqueeze(dim)))
            for t, b in inputs
        ]
    branches = [bounds for _, bounds in inputs if bounds]
    if all(bounds.dim != dim and bounds.values.shape[dim] == 1 for bounds in branches):
        return merge_bounds(branches)
    empty = torch.full((2, *[1] * rank), math.inf)
    values = [(b.values if b else empty).expand(2, *tensor.shape) for tensor, b in inputs]
    result = branches[0].replace_values(list(torch.cat(values, dim)))
    return replace(result, is_global=any(bounds.is_global for bounds in branches))


@_register_rule(
    "mean sum prod amax amin max min argmax argmin var std var_mean std_mean logsumexp any all "
    "linalg_vector_norm norm median"
)
def _trace_reduction(call: OperatorCall) -> AxisBounds:
    dims = call.normalize_dims(call.arguments.get("dim"))
    bounds = call.get_input_bounds().reduce_dims(dims)
    if call.output.dim() == call.input.dim():
        return bounds
    return bounds.replace_values([bound.squeeze(dims) for bound in bounds.values])


@_register_rule("_softmax _safe_softmax _log_softmax sort topk glu")
def _trace_dimension_mixing(call: OperatorCall) -> AxisBounds:
    return call.get_input_bounds().reduce_dims(call.normalize_dims(call["dim"]))


@_register_rule(
    "native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm native_group_norm "
    "native_layer_norm _fused_rms_norm"
)
def _trace_normalization(call: OperatorCall) -> AxisBounds:
    bounds, rank = call.get_input_bounds(), call.input.dim()
    if call.output_index:  # The saved statistics, which only the backward pass reads.
        raise UnsupportedOperation("for its statistics")
    if "normalized_shape" in call.arguments:
        dims = range(-len(call["normalized_shape"]), 0)
    elif "group" in call.name:
        dims = range(1 - rank, 0)
    else:  # Running statistics are constants. InstanceNorm computes statistics from its input.
        dims = range(2 - rank, 0) if call.arguments.get("training") else range(0)
    reduced = bounds.reduce_dims(dims)
    # A global normalization moves no element, so `stride` and `origin` remain valid.
    return merge_bounds([bounds, reduced]) if reduced.is_global else reduced


@_register_rule("mm bmm addmm baddbmm")
def _trace_matrix_product(call: OperatorCall) -> AxisBounds:
    *biases, left, right = (value for value in call.arguments.values() if isinstance(value, Tensor))
    branches = [bounds for bias in biases if (bounds := call.get_bounds(bias))]
    for tensor, dim in ((left, -1), (right, -2)):
        if bounds := call.get_bounds(tensor):
            branches.append(bounds.reduce_dims([dim]))
    return merge_bounds(branches)


@_register_rule(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _trace_attention(call: OperatorCall) -> AxisBounds:
    _reject_attention_masks(call, "attn_mask", "attn_bias")
    if call.output_index or call["is_causal"]:
        raise UnsupportedOperation("with an attention mask")
    queries = call.collect_bounds(["query", "attn_mask", "attn_bias"])
    keys = [bounds.reduce_dims([-2, -1]) for bounds in call.collect_bounds(["key", "value"])]
    return merge_bounds([bounds.reduce_dims([-1]) for bounds in queries] + keys)
