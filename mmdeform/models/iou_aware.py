"""Box heads whose class score also estimates the IoU, so that NMS keeps the most accurate box."""

from typing import Any

import torch
from mmdet.models.losses import accuracy
from mmdet.models.roi_heads import BBoxHead, Shared2FCBBoxHead
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from torch import Tensor

from .roi_head import select_class_deltas

# The target score increases from 0 to 1 between these IoUs with the ground truth.
_MIN_IOU, _MAX_IOU = 0.3, 0.9


class IoUAwareBBoxHead(BBoxHead):
    """mmdet's `BBoxHead` with an IoU-aware class loss.

    With `iou_aware`, the label of a positive RoI is split between its class and the background,
    according to the IoU of its predicted box. This is the quality target of Li et al. 2020, for a
    softmax classifier.
    """

    def __init__(self, *args: Any, iou_aware: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.iou_aware = iou_aware

    def loss(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        reduction_override: str | None = None,
    ) -> dict[str, Tensor]:
        """Return mmdet's losses, without the host synchronizations of `BBoxHead.loss`."""
        if not (len(labels) and self.with_cls and self.with_reg) or self.custom_activation:
            targets = labels, label_weights, bbox_targets, bbox_weights
            return super().loss(cls_score, bbox_pred, rois, *targets, reduction_override)
        deltas = select_class_deltas(bbox_pred, labels.clamp(max=bbox_pred.shape[1] // 4 - 1))
        terms = [(labels, label_weights)]
        if self.iou_aware:
            quality = self._compute_quality(deltas.float(), rois, labels, bbox_targets)
            background = torch.full_like(labels, self.num_classes)
            terms = [(labels, label_weights * quality), (background, label_weights * (1 - quality))]
        count = (label_weights > 0).sum().clamp(min=1)
        class_losses = [
            self.loss_cls(cls_score, *term, count, reduction_override) for term in terms
        ]
        box_loss = self.loss_bbox(
            *self.mask_negative_boxes(deltas, rois, bbox_targets, bbox_weights),
            avg_factor=len(labels),
            reduction_override=reduction_override,
        )
        return dict(loss_cls=sum(class_losses), acc=accuracy(cls_score, labels), loss_bbox=box_loss)

    def mask_negative_boxes(
        self, deltas: Tensor, rois: Tensor, bbox_targets: Tensor, bbox_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the predictions and targets for `loss_bbox`, made equal where `bbox_weights` is 0.

        mmdet's box losses synchronize with the host if they receive weights.
        """
        predictions = deltas
        if self.reg_decoded_bbox:
            predictions = get_box_tensor(self.bbox_coder.decode(rois[:, 1:], deltas))
        unit_box, is_positive = torch.arange(4, device=deltas.device) // 2, bbox_weights > 0
        return predictions.where(is_positive, unit_box), bbox_targets.where(is_positive, unit_box)

    @torch.no_grad()
    def _compute_quality(
        self, deltas: Tensor, rois: Tensor, labels: Tensor, targets: Tensor
    ) -> Tensor:
        """Return each RoI's IoU-based target score, or 0 if the RoI's label is the background."""
        boxes = self.bbox_coder.decode(rois[:, 1:], deltas)
        if not self.reg_decoded_bbox:
            targets = self.bbox_coder.decode(rois[:, 1:], targets)
        iou = bbox_overlaps(boxes, targets, is_aligned=True)
        quality = ((iou - _MIN_IOU) / (_MAX_IOU - _MIN_IOU)).clamp(0, 1)
        return quality.where(labels < self.num_classes, 0)


@MODELS.register_module()
class IoUAware2FCBBoxHead(IoUAwareBBoxHead, Shared2FCBBoxHead):
    """mmdet's `Shared2FCBBoxHead` with the class loss of `IoUAwareBBoxHead`."""
