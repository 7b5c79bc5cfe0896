"""Pascal VOC's mAP at IoU 0.5."""

import numpy as np
from mmdet.evaluation.functional import average_precision, eval_map
from mmdet.registry import METRICS

from .detections import DetectionMetric, EvaluatedImage
from .formatting import escape_text


@METRICS.register_module()
class VOCScores(DetectionMetric):
    """A metric that reports `mAP` (VOC 2010 and later) and `mAP_11_points` (VOC 2007).

    `eval_mode` is accepted because saved configs may contain it, but has no effect.
    """

    default_prefix = "pascal_voc"

    def __init__(self, eval_mode: str | None = None, **kwargs: str | None) -> None:
        super().__init__(**kwargs)

    def compute_metrics(self, results: list[EvaluatedImage]) -> dict[str, float]:
        classes = self.dataset_meta["classes"]
        detections = []
        for image in results:
            boxes, scores, labels, _ = image.detections
            rows = np.column_stack([boxes, scores])
            detections.append([rows[labels == label] for label in range(len(classes))])
        mean_ap, class_results = eval_map(
            detections,
            [_build_annotation(image) for image in results],
            dataset=list(map(escape_text, classes)),
            logger="current",
            nproc=1,
            use_legacy_coordinate=True,  # VOC includes both end pixels of a box.
        )
        ap_11_points = [
            average_precision(result["recall"], result["precision"], "11points")
            for result in class_results
            if result["num_gts"]
        ]
        return dict(mAP=float(mean_ap), mAP_11_points=float(np.mean(ap_11_points or [0])))


def _build_annotation(image: EvaluatedImage) -> dict[str, np.ndarray]:
    """Return the ground truth of `image` in the format of `eval_map`."""
    boxes = np.array([instance["bbox"] for instance in image.ground_truth]).reshape(-1, 4)
    labels = np.array([instance["bbox_label"] for instance in image.ground_truth], int)
    is_ignored = np.array([instance["ignore_flag"] for instance in image.ground_truth], bool)
    return dict(
        bboxes=boxes[~is_ignored],
        labels=labels[~is_ignored],
        bboxes_ignore=boxes[is_ignored],
        labels_ignore=labels[is_ignored],
    )
