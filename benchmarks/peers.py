"""Bind mmdeform's operators and the installed peer implementations to benchmark operands."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor

from mmdeform import ops


class Contender(NamedTuple):
    """An implementation bound to its arguments. `inputs` are the tensors that require gradients."""

    call: Callable[[], Tensor]
    inputs: list[Tensor]

    def create_step(self) -> Callable[[], object]:
        """Return a function that runs the forward and the backward pass."""
        grad = torch.randn_like(self.call())
        return lambda: torch.autograd.grad(self.call(), self.inputs, grad)


def bind_arguments(
    function: Callable[..., Tensor], *arguments: object, **kwargs: object
) -> Contender:
    inputs = [each for each in (*arguments, *kwargs.values()) if getattr(each, "requires_grad", 0)]
    return Contender(partial(function, *arguments, **kwargs), inputs)


@cache
def import_peer(name: str) -> ModuleType | None:
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    # Without its extension, mmcv runs on mmdeform's kernels.
    is_lite = name == "mmcv.ops" and not hasattr(sys.modules["mmcv._ext"], "__file__")
    return None if is_lite else module


def _concatenate_operands(*tensors: Tensor, multiple: int = 1) -> Tensor:
    """Concatenate `tensors` on the last axis, and pad the result to a multiple of `multiple`.

    Some peers take the offsets and the weights as one operand.
    """
    packed = torch.cat(tensors, -1).detach().flatten(3)
    return torch.nn.functional.pad(packed, (0, -packed.shape[3] % multiple)).requires_grad_()


def bind_convolutions(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, stride: int, dilation: int
) -> dict[str, Contender]:
    steps, groups = (stride, dilation, dilation), input.shape[1] // weight.shape[1]
    offset_groups = offset.shape[1] // 18
    functions = dict(mmdeform=ops.deform_conv2d, torchvision=torchvision.ops.deform_conv2d)
    if deformops := import_peer("deformops.integrations.torchvision"):
        functions["deformops"] = deformops.deform_conv2d
    contenders = {
        name: bind_arguments(function, input, offset, weight, None, *steps, mask=mask)
        for name, function in functions.items()
    }
    if tvdcn := import_peer("tvdcn.ops"):
        pairs = [(step, step) for step in steps]
        arguments = input, weight, offset, mask, None, *pairs, groups
        contenders["tvdcn"] = bind_arguments(tvdcn.deform_conv2d, *arguments)
    if input.is_cuda and mask is not None and (mmcv := import_peer("mmcv.ops")):
        # mmcv reads every tensor as NCHW.
        tensors = (t.detach().contiguous().requires_grad_() for t in (input, offset, mask, weight))
        arguments = *tensors, None, *steps, groups, offset_groups
        contenders["mmcv"] = bind_arguments(mmcv.modulated_deform_conv2d, *arguments)
    return contenders


def bind_attentions(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> dict[str, Contender]:
    contenders = dict(
        mmdeform=bind_arguments(ops.deform_attention, value, shapes, locations, weights)
    )
    arguments = value, shapes, shapes.prod(1).cumsum(0) - shapes.prod(1)
    if deformops := import_peer("deformops.registry"):
        flat_weights = weights.detach().flatten(3).requires_grad_()
        contenders["deformops"] = bind_arguments(
            deformops.msda, *arguments, locations, flat_weights
        )
    if value.is_cuda and (mmcv := import_peer("mmcv.ops")):
        function = mmcv.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply
        contenders["mmcv"] = bind_arguments(function, *arguments, locations, weights, 64)
    if value.is_cuda and (dcnv4 := import_peer("DCNv4.functions")):
        # DCNv4 applies a softmax to the weights.
        packed = _concatenate_operands(locations.flatten(3), weights.flatten(3).log())
        function = dcnv4.FlashDeformAttnFunction.apply
        contenders["DCNv4"] = bind_arguments(function, *arguments, packed, 64, weights.shape[4])
    return contenders


def bind_aggregations(input: Tensor, offset: Tensor, mask: Tensor) -> dict[str, Contender]:
    """Return the contenders for a 3×3 aggregation of `input` with padding 1."""
    contenders = dict(
        mmdeform=bind_arguments(ops.deform_aggregate, input, offset, mask, 3, padding=1)
    )
    groups = mask.shape[3] // 9
    depth = input.shape[3] // groups
    if deformops := import_peer("deformops.registry"):
        packed = _concatenate_operands(offset.unflatten(3, (-1, 2)), mask[..., None])
        contenders["deformops"] = bind_arguments(
            deformops.attn, input, packed, groups=groups, group_dims=depth
        )
    if input.is_cuda and (dcnv4 := import_peer("DCNv4.functions")):
        packed = _concatenate_operands(
            *(t.unflatten(3, (groups, -1)) for t in (offset, mask)), multiple=8
        )
        options = 3, 3, 1, 1, 1, 1, 1, 1, groups, depth, 1.0, 256, 0
        contenders["DCNv4"] = bind_arguments(dcnv4.DCNv4Function.apply, input, packed, *options)
    return contenders


def bind_poolings(
    input: Tensor, rois: Tensor, offset: Tensor | None, scale: float, ratio: int, sensitive: bool
) -> dict[str, Contender]:
    """Return the contenders for pooling `rois` into 7×7 bins. torchvision ignores `offset`."""
    function = ops.deform_ps_roi_pool if sensitive else ops.deform_roi_pool
    aligned = partial(torchvision.ops.roi_align, aligned=True)
    peer, options = torchvision.ops.ps_roi_align if sensitive else aligned, (7, scale, ratio)
    contenders = dict(
        mmdeform=bind_arguments(function, input, rois, offset, *options),
        torchvision=bind_arguments(peer, input, rois.to(input.dtype), *options),
    )
    if input.is_cuda and not sensitive and (mmcv := import_peer("mmcv.ops")):
        arguments = input, rois.to(input.dtype), offset, *options, 0.1
        contenders["mmcv"] = bind_arguments(mmcv.deform_roi_pool, *arguments)
    return contenders
