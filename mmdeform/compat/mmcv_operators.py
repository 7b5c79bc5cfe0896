"""Replace the functions that mmcv's layers call, if mmcv has no compiled extension.

The replacements are for mmcv's Python functions, not for the extension's kernels, because the
Python functions reject some batch sizes, cast the input to the offset's dtype and force NCHW.
"""

import sys
from collections.abc import Callable

import torchvision
from mmcv.ops import multi_scale_deform_attn
from mmengine.registry import MODELS
from torch import Tensor, nn

from .. import ops
from ..integrations import mmcv_signatures
from ..ops.common import IntPair
from . import mmcv_torch_operators as torch_operators
from .mmcv_extension import is_compiled

upstream_attention = multi_scale_deform_attn.multi_scale_deformable_attn_pytorch


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    return ops.deform_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


class _SyncBatchNorm(nn.SyncBatchNorm):
    """torch's `SyncBatchNorm` with the constructor signature of mmcv's `SyncBatchNorm`."""

    def __init__(
        self, *args: object, stats_mode: str = "default", group: object = None, **kwargs: object
    ) -> None:
        super().__init__(*args, process_group=group, **kwargs)  # type: ignore[misc, arg-type]


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    options = output_size, spatial_scale, sampling_ratio
    if pool_mode not in ("avg", "max"):
        raise ValueError(f"pool_mode must be 'avg' or 'max', got {pool_mode!r}")
    if pool_mode == "max":
        return torch_operators.max_roi_align(input, rois, *options, aligned)
    if aligned:
        return ops.deform_roi_pool(input, rois, None, *options)
    return torchvision.ops.roi_align(input, rois, *options)


def replace_mmcv_functions() -> None:
    """Rebind the operators in every `mmcv.ops` module, unless mmcv is compiled."""
    if is_compiled():
        return
    functions: list[Callable[..., Tensor]] = [
        mmcv_signatures.deform_conv2d,
        mmcv_signatures.modulated_deform_conv2d,
        multi_scale_deformable_attn_pytorch,
        ops.deform_roi_pool,
        roi_align,
        torch_operators.carafe,
        torch_operators.masked_conv2d,
        torch_operators.roi_pool,
        torch_operators.sigmoid_focal_loss,
        torch_operators.softmax_focal_loss,
    ]
    replacements = {function.__name__: function for function in functions}
    replacements["carafe_naive"] = torch_operators.carafe
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith("mmcv.ops"):
            vars(module).update({k: v for k, v in replacements.items() if k in vars(module)})
    attention = multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    attention.apply = mmcv_signatures.apply_attention
    MODELS.register_module("MMSyncBN", force=True, module=_SyncBatchNorm)
