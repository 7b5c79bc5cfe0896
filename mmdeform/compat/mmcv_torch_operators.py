"""mmcv's non-deformable operators, implemented with torch and torchvision."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.nn.functional import conv2d, logsigmoid, max_pool2d, pad

from ..ops.common import (
    IntPair,
    disable_autocast,
    get_compute_dtype,
    to_int_pair,
    validate_batch_indices,
)
from ..ops.geometry import create_grid_indices


def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsample `features` by `scale_factor`, weighting each source pixel's window by `masks`."""
    batch, channels, height, width = features.shape
    padded = pad(features, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    fine_size = height, scale_factor, width, scale_factor
    weights = masks.reshape(batch, group_size, 1, kernel_size**2, *fine_size).unbind(3)
    output = features.new_zeros(())
    for tap, weight in enumerate(weights):
        y, x = divmod(tap, kernel_size)
        window = padded[..., y : y + height, None, x : x + width, None]
        output = torch.addcmul(output, window, weight)
    return output.reshape(batch, channels, height * scale_factor, width * scale_factor)


def masked_conv2d(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: int = 0, stride: int = 1
) -> Tensor:
    output = conv2d(features, weight, bias, stride, padding)
    if output.shape[2:] != mask.shape[1:]:
        raise ValueError(
            f"mask size {list(mask.shape[1:])} must equal the output size {list(output.shape[2:])}"
        )
    return output * (mask[:, None] > 0)


def _add_roi_validation(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `pool` to use one dtype, validate batch indices and propagate non-finite boxes."""

    @functools.wraps(pool)
    def run_pooling(input: Tensor, rois: Tensor, *args: object, **kwargs: object) -> Tensor:
        dtype = get_compute_dtype(input)
        rois = validate_batch_indices(rois.to(dtype), len(input))
        with disable_autocast():
            pooled = pool(input.to(dtype), rois.nan_to_num(0, 0, 0), *args, **kwargs)
        return (pooled + (0 * rois).sum(1)[:, None, None, None]).to(input.dtype)

    return run_pooling


@_add_roi_validation
def roi_pool(
    input: Tensor, rois: Tensor, output_size: IntPair, spatial_scale: float = 1.0
) -> Tensor:
    """Max-pool `rois` from `input`, with mmcv's rounding of the bin coordinates.

    Each bin is passed to torchvision as a separate box, because torchvision rounds differently.
    """
    size = to_int_pair("output_size", output_size, 1)
    corner = rois[:, None, 1:3] * spatial_scale
    extent = (rois[:, None, 3:] + 1) * spatial_scale - corner
    bins = create_grid_indices(size, rois.dtype, rois.device).T.flip(1)
    step = torch.stack([extent[..., 0] / size[1], extent[..., 1] / size[0]], 2)
    first, last = (corner + bins * step).floor(), (corner + (bins + 1) * step).ceil() - 1
    boxes = torch.cat([rois[:, None, :1].expand(-1, len(bins), 1), first, last], 2)
    pooled = torchvision.ops.roi_pool(input, boxes.flatten(0, 1), 1)
    pooled = pooled.view(len(rois), len(bins), input.shape[1]) * (extent > 0).all(2, keepdim=True)
    return pooled.mT.reshape(len(rois), input.shape[1], *size)


@_add_roi_validation
def max_roi_align(
    input: Tensor, rois: Tensor, size: IntPair, scale: float, ratio: int, aligned: bool
) -> Tensor:
    """Return the maximum of each bin's samples. RoIs with equal sample counts are batched."""
    rows, columns = to_int_pair("output_size", size, 1)
    extent = ((rois[:, 3:] - rois[:, 1:3]) * scale).clamp(min=0 if aligned else 1)
    counts = (extent / extent.new_tensor([columns, rows])).ceil().long()
    counts = counts if ratio <= 0 else torch.full_like(counts, ratio)
    output = input.new_zeros(len(rois), input.shape[1], rows, columns) + 0 * input.flatten()[:1]
    for column_samples, row_samples in counts[counts.amin(1) > 0].unique(dim=0).tolist():
        selected = (counts[:, 0] == column_samples) & (counts[:, 1] == row_samples)
        fine_size = rows * row_samples, columns * column_samples
        samples = torchvision.ops.roi_align(input, rois[selected], fine_size, scale, 1, aligned)
        output[selected] = max_pool2d(samples, (row_samples, column_samples))
    return output


def _compute_focal_term(log_p: Tensor, gamma: float) -> Tensor:
    """Return `-(1 - p)^gamma · log_p`, where `p = exp(log_p)`.

    The clamp keeps the gradient finite at `p = 1` for `gamma < 1`.
    """
    return -((-log_p.expm1()).clamp(min=torch.finfo(log_p.dtype).tiny) ** gamma) * log_p


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the focal loss, where `target == input.shape[1]` is the background."""
    class_count = input.shape[1]
    is_target = target[:, None] == torch.arange(class_count, device=input.device)
    log_p = logsigmoid(input.where(is_target, -input))
    loss = _compute_focal_term(log_p, gamma) * torch.where(is_target, alpha, 1 - alpha)
    if weight is not None:
        # The background has weight 1.
        weight = pad(weight, (0, class_count + 1 - len(weight)), value=1)
        loss = loss * weight[target, None]
    return loss if reduction == "none" else loss.sum() / (len(input) if reduction == "mean" else 1)


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the focal loss. A `target` below 0 is ignored."""
    label = target.clamp(min=0)
    log_p = input.log_softmax(1).gather(1, label[:, None])[:, 0]
    loss = alpha * _compute_focal_term(log_p, gamma) * (target >= 0)
    loss = loss if weight is None else loss * weight[label]
    return loss if reduction == "none" else loss.sum() / (len(input) if reduction == "mean" else 1)


def compute_nms_groups(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """Return, for each box that NMS keeps, the indices of that box and its suppressed boxes."""
    order = detections[:, 4].argsort(descending=True)
    boxes = detections[order, :4]
    overlaps = (torchvision.ops.box_iou(boxes, boxes) >= iou_threshold).numpy()
    is_unassigned, groups = np.ones(len(order), bool), []
    for best in range(len(order)):
        if is_unassigned[best]:
            is_unassigned[best] = False
            members = np.flatnonzero(overlaps[best] & is_unassigned)
            is_unassigned[members] = False
            groups.append(order[[best, *members]].tolist())
    return groups
