"""Patches that stop mmdet and mmcv from detaching detection scores from the autograd graph."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from mmcv.ops.nms import SoftNMSop
from mmdet.models.dense_heads import base_dense_head
from torch import Tensor, nn

_soft_nms = SoftNMSop.apply
_patch_lock = threading.RLock()


@contextlib.contextmanager
def enable_score_gradients(model: nn.Module) -> Iterator[None]:
    """Make the scores of `model.predict` differentiable. The patches change no output value."""
    with _patch_lock:
        originals = SoftNMSop.apply, base_dense_head.select_single_mlvl
        SoftNMSop.apply = _apply_differentiable_soft_nms
        if not hasattr(model, "roi_head"):  # The proposals of a two-stage detector stay detached.
            base_dense_head.select_single_mlvl = _select_image_tensors
        try:
            yield
        finally:
            SoftNMSop.apply, base_dense_head.select_single_mlvl = originals


def _select_image_tensors(
    levels: Sequence[Tensor], batch_id: int, detach: bool = True
) -> list[Tensor]:
    """Return element `batch_id` of each tensor in `levels`. `detach` is ignored."""
    return [level[batch_id] for level in levels]


def _apply_differentiable_soft_nms(
    boxes: Tensor, scores: Tensor, *args: object
) -> tuple[Tensor, Tensor]:
    """Return the output of soft-NMS, with each score's decay factor treated as a constant."""
    detections, indices = _soft_nms(boxes.detach(), scores.detach(), *args)
    detections, kept_scores = detections[: len(indices)], scores[indices, None]
    decayed_scores = detections[:, 4:] * (kept_scores / kept_scores.detach())
    return torch.cat([detections[:, :4], decayed_scores], 1), indices
