"""R-FCN (Dai et al. 2016) and Deformable R-FCN (Dai et al. 2017)."""

import itertools
from collections.abc import Sequence

import torch
from mmdet.models.detectors import TwoStageDetector
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox2roi
from mmdet.utils import ConfigType, OptMultiConfig
from mmengine.config import ConfigDict
from torch import Tensor

from ..nn import PSRoIPool
from .iou_aware import IoUAwareBBoxHead
from .roi_head import RefiningRoIHead


@MODELS.register_module()
class RFCN(TwoStageDetector):
    """The R-FCN detector, a two-stage detector whose RoI head has no per-RoI learned layers."""


@MODELS.register_module()
class RFCNHead(IoUAwareBBoxHead):
    """A box head that averages position-sensitive class and box score maps over each RoI.

    Args:
        deformable: predict an offset for each bin, separately for each class.
        hard_examples: number of RoIs per image to train on, selected by the highest sum of class
            and box loss. None trains on all sampled RoIs.
        iou_aware: see `IoUAwareBBoxHead`.
    """

    def __init__(
        self,
        in_channels: int = 1024,
        num_classes: int = 80,
        roi_feat_size: int = 7,
        featmap_stride: int = 16,
        sampling_ratio: int = 4,
        deformable: bool = False,
        gamma: float = 0.1,
        hard_examples: int | None = 128,
        iou_aware: bool = False,
        init_cfg: OptMultiConfig = None,
        **kwargs: object,
    ) -> None:
        super().__init__(
            in_channels=1,
            num_classes=num_classes,
            roi_feat_size=roi_feat_size,
            reg_class_agnostic=True,
            iou_aware=iou_aware,
            init_cfg=init_cfg or dict(type="Normal", layer="Conv2d", std=0.01),
            **kwargs,
        )
        del self.fc_cls, self.fc_reg
        self.in_channels, self.hard_examples = in_channels, hard_examples
        self.cls_pool, self.reg_pool = (
            PSRoIPool(
                in_channels,
                outputs,
                offset_groups if deformable else 0,
                output_size=roi_feat_size,
                spatial_scale=1 / featmap_stride,
                sampling_ratio=sampling_ratio,
                gamma=gamma,
            )
            for outputs, offset_groups in ((num_classes + 1, num_classes + 1), (4, 1))
        )

    def forward(
        self, features: Tensor, rois: Tensor, score_maps: Sequence[Tensor | None] = (None, None)
    ) -> tuple[Tensor, Tensor]:
        """Return class logits [RoIs, classes + 1] and box deltas [RoIs, 4] for `rois`."""
        scores = self.cls_pool(features, rois, score_maps[0])
        return scores.float().mean((2, 3)), self.predict_deltas(features, rois, score_maps[1])

    def predict_deltas(
        self, features: Tensor, rois: Tensor, score_maps: Tensor | None = None
    ) -> Tensor:
        """Return the box deltas [RoIs, 4] for `rois`."""
        return self.reg_pool(features, rois, score_maps).float().mean((2, 3))

    def compute_ohem_loss(
        self, features: Tensor, sampling_results: list[SamplingResult], train_cfg: ConfigDict
    ) -> dict[str, Tensor]:
        """Return the losses of the `hard_examples` highest-loss RoIs of each image."""
        rois = bbox2roi([sampled.priors for sampled in sampling_results])
        examples = [rois, *self.get_targets(sampling_results, train_cfg)]
        score_maps = self.cls_pool.conv(features), self.reg_pool.conv(features)
        counts = [len(sampled.priors) for sampled in sampling_results]
        if self.hard_examples is not None and max(counts) > self.hard_examples:
            with torch.no_grad():
                losses = self.compute_roi_losses(*self(features, rois, score_maps), *examples)
            # Otherwise autocast would reuse the weights that it cast without gradients.
            torch.clear_autocast_cache()
            indices = _select_top_k_per_image(losses, counts, self.hard_examples)
            examples = [tensor[indices] for tensor in examples]
        return self.loss(*self(features, examples[0], score_maps), *examples)

    def compute_roi_losses(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
    ) -> Tensor:
        """Return the sum of the class loss and the box loss of each RoI."""
        boxes = self.mask_negative_boxes(bbox_pred, rois, bbox_targets, bbox_weights)
        class_loss = self.loss_cls(cls_score, labels, label_weights, reduction_override="none")
        box_loss = self.loss_bbox(*boxes, reduction_override="none")
        return class_loss + (box_loss.sum(1) if box_loss.dim() == 2 else box_loss)


def _select_top_k_per_image(values: Tensor, counts: list[int], k: int) -> Tensor:
    """Return the sorted indices of the `k` largest `values` in each segment of length `counts`."""
    segments = zip(itertools.accumulate(counts, initial=0), values.split(counts))
    indices = [start + segment.topk(min(k, len(segment))).indices for start, segment in segments]
    return torch.cat(indices).sort().values


@MODELS.register_module()
class RFCNRoIHead(RefiningRoIHead):
    """A RoI head without an extractor, because `RFCNHead` pools its own score maps."""

    def init_bbox_head(self, bbox_roi_extractor: None, bbox_head: ConfigType) -> None:
        self.bbox_head = MODELS.build(bbox_head)

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        cls_score, bbox_pred = self.bbox_head(x[0], rois)
        return dict(cls_score=cls_score, bbox_pred=bbox_pred)

    def predict_deltas(self, x: Sequence[Tensor], rois: Tensor) -> Tensor:
        # The deltas are class-agnostic, so the costlier class pooling is skipped.
        return self.bbox_head.predict_deltas(x[0], rois)

    def bbox_loss(self, x: Sequence[Tensor], sampling_results: list[SamplingResult]) -> dict:
        return dict(
            loss_bbox=self.bbox_head.compute_ohem_loss(x[0], sampling_results, self.train_cfg)
        )
