"""Time `COCOScores` against pycocotools, on 5,000 generated images of 100 detections."""

import contextlib
import io
import time
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import print_table, report_ratio

from mmdeform.evaluation import COCOScores
from mmdeform.evaluation.detections import Detections

IMAGES, CLASSES, DETECTIONS = 5000, 80, 100
Sample = dict[str, Any]


def generate_sample(id: int) -> Sample:
    """Return a random sample with about 7 objects, as in COCO, and detections near the objects."""
    rng = np.random.default_rng(id)
    count = rng.integers(1, 14)
    corners, sizes = rng.uniform(0, 400, (count, 2)), np.exp(rng.uniform(2, 5.5, (count, 2)))
    boxes, labels = np.hstack([corners, corners + sizes]), rng.integers(CLASSES, size=count)
    ground_truth = [
        dict(bbox=box, bbox_label=label, area=area, ignore_flag=int(rng.random() < 0.02))
        for box, label, area in zip(boxes.tolist(), labels.tolist(), sizes.prod(1).tolist())
    ]
    source_indices, scores = rng.integers(count, size=DETECTIONS), rng.random(DETECTIONS) ** 4
    error = rng.uniform(-0.4, 0.4, (DETECTIONS, 4)) * (1.1 - scores[:, None])
    random_labels = rng.integers(CLASSES, size=DETECTIONS)
    detections = dict(
        bboxes=torch.tensor(
            boxes[source_indices] + error * np.tile(sizes[source_indices], 2)
        ).float(),
        scores=torch.tensor(scores).float(),
        labels=torch.tensor(
            np.where(rng.random(DETECTIONS) < 0.3, labels[source_indices], random_labels)
        ),
    )
    return dict(img_id=id, ori_shape=(640, 640), instances=ground_truth, pred_instances=detections)


def run_mmdeform(samples: list[Sample]) -> tuple[float, list[float]]:
    start, metric = time.perf_counter(), COCOScores()
    metric.dataset_meta = dict(classes=[str(label) for label in range(CLASSES)])
    metric.process(None, samples)
    scores = list(metric.evaluate(len(samples)).values())[:12]
    return time.perf_counter() - start, scores


def run_pycocotools(samples: list[Sample]) -> tuple[float, list[float]]:
    """Return the seconds to evaluate `samples`, excluding input conversion, and the 12 metrics."""
    ground_truth, detections, annotations = COCO(), [], []
    for sample in samples:
        id = sample["img_id"]
        detections += Detections.from_instances(sample["pred_instances"]).to_coco(
            id, range(CLASSES)
        )
        for instance in sample["instances"]:
            x1, y1, x2, y2 = instance["bbox"]
            entry = dict(id=len(annotations) + 1, image_id=id, bbox=[x1, y1, x2 - x1, y2 - y1])
            entry.update(category_id=instance["bbox_label"], iscrowd=instance["ignore_flag"])
            annotations.append(dict(entry, area=instance["area"]))
    ground_truth.dataset = dict(
        info={},
        images=[dict(id=sample["img_id"]) for sample in samples],
        categories=[dict(id=id) for id in range(CLASSES)],
        annotations=annotations,
    )
    start = time.perf_counter()
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return time.perf_counter() - start, evaluation.stats.tolist()


def main() -> None:
    samples = [generate_sample(id) for id in range(IMAGES)]
    with contextlib.redirect_stdout(io.StringIO()):
        (seconds, scores), (peer_seconds, expected) = (
            run_mmdeform(samples),
            run_pycocotools(samples),
        )
    rows = [
        ["pycocotools", f"{peer_seconds:.1f}", expected[0]],
        ["COCOScores", f"{seconds:.2f}", scores[0]],
    ]
    print_table(["Evaluator", "Seconds", "AP"], rows)
    report_ratio("COCO evaluation: speed-up over pycocotools", peer_seconds / seconds, minimum=10)
    difference = np.abs(np.subtract(scores, expected)).max()
    report_ratio(
        "COCO evaluation: largest difference in the twelve metrics", difference, maximum=1e-9
    )


if __name__ == "__main__":
    main()
