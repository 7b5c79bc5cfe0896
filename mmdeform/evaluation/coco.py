"""COCO's twelve summary metrics and the AP of each class."""

from collections.abc import Sequence
from pathlib import Path

import hotcoco
import numpy as np
from mmdet.registry import METRICS
from mmengine.logging import print_log

from ..errors import DataError
from ..utils.atomic_write import encode_json
from ..utils.output_files import OutputWriter
from .detections import DetectionMetric, EvaluatedImage, convert_to_coco_results, get_max_detections
from .formatting import Table, format_metric, format_table, format_title
from .result import DetectionDetails, EvaluationResult

_SUMMARY_KEYS = "mAP mAP_50 mAP_75 mAP_s mAP_m mAP_l AR_1 AR_10 AR_{limit} AR_s AR_m AR_l".split()


@METRICS.register_module()
class COCOScores(DetectionMetric):
    """A metric that reports COCO's AP and AR as fractions, omitting values without ground truth.

    Args:
        metric: "bbox", "segm" or both.
        outfile: path of the predictions, which use the ids of the annotation file.
        command: name of the command that is recorded as the writer of `outfile`.
        split: split name for the table's title.
        ann_file: ignored, because the dataset supplies the ground truth. mmdet's configs set it.
    """

    default_prefix = "coco"

    def __init__(
        self,
        metric: str | Sequence[str] = "bbox",
        outfile: str | None = None,
        command: str = "test",
        split: str | None = None,
        ann_file: str | None = None,
        **kwargs: str | None,
    ) -> None:
        super().__init__(**kwargs)
        self.iou_types = [metric] if isinstance(metric, str) else list(metric)
        self.outfile, self.writer, self.split = outfile, OutputWriter(command), split
        self.result = EvaluationResult()

    def compute_metrics(self, results: list[EvaluatedImage]) -> dict[str, float]:
        # pycocotools breaks ties between equal scores by image id.
        images = sorted(results, key=lambda image: (isinstance(image.id, str), image.id))
        if self.outfile:
            content = encode_json(convert_to_coco_results(images))
            self.writer.write_default_file(Path(self.outfile), content)
        if all(instance["ignore_flag"] for image in images for instance in image.ground_truth):
            raise DataError(
                f"Cannot evaluate: none of the {len(images)} images has a ground-truth object"
            )
        classes = self.dataset_meta["classes"]
        self.result = EvaluationResult(detection=DetectionDetails(classes, images))
        for iou_type in self.iou_types:
            evaluation = run_coco_evaluation(images, len(classes), iou_type)
            summary = [line.replace("= -1.000", "= -") for line in evaluation.summary_lines()]
            metrics, table = _extract_metrics(evaluation, classes)
            title = format_title(f"COCO metrics ({iou_type})", self.split)
            print_log("\n".join([format_table(title, table), *summary]), "current")
            self.result.tables[title] = table
            self.result.metrics.update({f"{iou_type}_{key}": metrics[key] for key in metrics})
        return self.result.metrics


def run_coco_evaluation(
    images: list[EvaluatedImage],
    class_count: int,
    iou_type: str,
    iou_thresholds: list[float] | None = None,
) -> hotcoco.COCOeval:
    """Return a `COCOeval` for `images`, after calling `evaluate` and `accumulate`.

    Ground-truth ids and detection ids start at 1, in the order of `images`.
    """
    ground_truth = _build_ground_truth(images, class_count, iou_type)
    detections = ground_truth.load_res(_build_detections(images, class_count, iou_type))
    evaluation = hotcoco.COCOeval(ground_truth, detections, iou_type)
    max_objects = max(len(image.ground_truth) for image in images)
    evaluation.params.max_dets = [1, 10, get_max_detections(max_objects)]
    if iou_thresholds:
        evaluation.params.iou_thrs = iou_thresholds
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def _build_ground_truth(
    images: list[EvaluatedImage], class_count: int, iou_type: str
) -> hotcoco.COCO:
    """Return the ground truth of `images` as a COCO dataset. Ids start at 1; 0 means unmatched."""
    annotations: list[dict[str, object]] = []
    for image_id, image in enumerate(images, 1):
        for instance in image.ground_truth:
            x1, y1, x2, y2 = instance["bbox"]
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image_id,
                    category_id=instance["bbox_label"] + 1,
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    area=instance["area"],
                    iscrowd=instance["ignore_flag"],
                )
            )
            if iou_type == "segm":
                annotations[-1]["segmentation"] = instance["mask"]
    image_entries = [
        dict(id=image_id, height=image.shape[0], width=image.shape[1], file_name="")
        for image_id, image in enumerate(images, 1)
    ]
    # Class names are not passed, because hotcoco rejects strings that contain surrogates.
    categories = [dict(id=label + 1, name=str(label)) for label in range(class_count)]
    return hotcoco.COCO(dict(images=image_entries, annotations=annotations, categories=categories))


def _build_detections(
    images: list[EvaluatedImage], class_count: int, iou_type: str
) -> np.ndarray | list[dict[str, object]]:
    """Return the detections of `images` in a format that `COCO.load_res` accepts."""
    if iou_type == "segm":  # Without "bbox", the area is computed from the mask.
        return [
            {key: value for key, value in result.items() if key != "bbox"}
            for image_id, image in enumerate(images, 1)
            for result in image.detections.to_coco(image_id, range(1, class_count + 1))
        ]
    boxes, scores, labels = map(np.concatenate, zip(*(image.detections[:3] for image in images)))
    detection_counts = [len(image.detections.scores) for image in images]
    image_ids = np.repeat(np.arange(1, len(images) + 1), detection_counts)
    sizes = boxes[:, 2:] - boxes[:, :2]
    return np.column_stack([image_ids, boxes[:, :2], sizes, scores, labels + 1])


def _extract_metrics(
    evaluation: hotcoco.COCOeval, classes: Sequence[str]
) -> tuple[dict[str, float], Table]:
    """Return the metrics of a summarized `evaluation`, and their table by class."""
    metrics = {
        key.format(limit=evaluation.params.max_dets[-1]): float(value)
        for key, value in zip(_SUMMARY_KEYS, evaluation.stats)
        if value >= 0
    }
    header = ["class", "AP", "AP50", "AP75", "AP small", "AP medium", "AP large", "AR"]
    table = [header, ["(all)", *map(format_metric, [*evaluation.stats[:6], evaluation.stats[8]])]]
    # [class, area, IoU, recall] and [class, IoU], at the highest detection limit.
    precision = np.asarray(evaluation.eval["precision"])[..., -1].transpose(2, 3, 0, 1)
    recall = np.asarray(evaluation.eval["recall"])[..., 0, -1].T
    for name, (curves, *curves_by_area), class_recall in zip(classes, precision, recall):
        if curves.max() >= 0:
            metrics[f"AP/{name}"] = float(curves.mean())
            columns = curves, curves[0], curves[5], *curves_by_area, class_recall
            table.append([name, *(format_metric(column.mean()) for column in columns)])
    return metrics, table
