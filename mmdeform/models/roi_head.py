"""A RoI head that can refine its proposals with its own box regressor before it classifies them."""

from collections.abc import Sequence

import torch
from mmdet.models.roi_heads import StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox2roi
from mmdet.utils import ConfigType, InstanceList, OptConfigType
from torch import Tensor


@MODELS.register_module()
class RefiningRoIHead(StandardRoIHead):
    """mmdet's `StandardRoIHead` with an optional second pass in inference.

    With `test_cfg.rcnn.refine_proposals`, each proposal is first replaced by its regressed box.
    Training and the weights are the same as in `StandardRoIHead`.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        value = (self.test_cfg or {}).get("refine_proposals")
        if not isinstance(value, bool | None):
            raise TypeError(f"test_cfg.rcnn.refine_proposals must be True or False, got {value!r}")

    def init_bbox_head(self, bbox_roi_extractor: OptConfigType, bbox_head: ConfigType) -> None:
        if bbox_roi_extractor is None:
            raise ValueError(
                "RefiningRoIHead requires a bbox_roi_extractor. For R-FCN, use RFCNRoIHead, "
                "which also accepts test_cfg.rcnn.refine_proposals"
            )
        super().init_bbox_head(bbox_roi_extractor, bbox_head)

    @property
    def refines_proposals(self) -> bool:
        # `with_reg` is missing in SABL's head, which does not regress deltas.
        has_deltas = getattr(self.bbox_head, "with_reg", False)
        return bool(has_deltas and (self.test_cfg or {}).get("refine_proposals"))

    def predict_bbox(
        self,
        x: Sequence[Tensor],
        batch_img_metas: list[dict],
        rpn_results_list: InstanceList,
        rcnn_test_cfg: ConfigType,
        rescale: bool = False,
    ) -> InstanceList:
        if self.refines_proposals and any(map(len, rpn_results_list)):
            rpn_results_list = self._refine_proposals(x, batch_img_metas, rpn_results_list)
        return super().predict_bbox(x, batch_img_metas, rpn_results_list, rcnn_test_cfg, rescale)

    def predict_deltas(self, x: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Return the box deltas [RoIs, 4] for the most probable class of each RoI in `rois`."""
        results = self._bbox_forward(x, rois)
        return select_top_class_deltas(results["cls_score"], results["bbox_pred"])

    @torch.no_grad()
    def _refine_proposals(
        self, x: Sequence[Tensor], image_metas: list[dict], proposals: InstanceList
    ) -> InstanceList:
        deltas = self.predict_deltas(x, bbox2roi([each.bboxes for each in proposals])).float()
        refined = [each.clone() for each in proposals]
        deltas_by_image = deltas.split([len(each) for each in proposals])
        for each, image_deltas, meta in zip(refined, deltas_by_image, image_metas):
            each.bboxes = self.bbox_head.bbox_coder.decode(
                each.bboxes, image_deltas, max_shape=meta["img_shape"]
            )
        return refined


def select_top_class_deltas(logits: Tensor, deltas: Tensor) -> Tensor:
    """Return the [RoIs, 4] columns of `deltas` that belong to each RoI's top foreground class."""
    class_count = deltas.shape[1] // 4
    if class_count == 1:
        return deltas
    return select_class_deltas(deltas, logits[:, :class_count].argmax(1))


def select_class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    """Return the [RoIs, 4] columns of `deltas` [RoIs, 4 × classes] that belong to `labels`."""
    indices = labels[:, None, None].expand(-1, 1, 4)
    return deltas.unflatten(1, (deltas.shape[1] // 4, 4)).gather(1, indices)[:, 0]
