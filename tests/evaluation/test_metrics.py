import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operator_helpers import get_reference_path
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from mmdeform.datasets import DetectionDataset
from mmdeform.evaluation import COCOScores, FCNMetric, VOCScores
from mmdeform.evaluation.result import collect_result


def run_pycocotools(annotations, predictions):
    ground_truth = COCO(annotations)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(predictions)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize("source", ["shapes", "coco-tiny"])
def test_coco_metrics_match_pycocotools(source, shapes, tmp_path):
    """The detections are noisy ground-truth boxes with tied scores. coco-tiny has crowds."""
    file = shapes / "annotations/instances_val.json"
    if source == "coco-tiny":
        file = get_reference_path("data/coco-tiny/annotations/instances_val2017.json")
    dataset, metric = (
        DetectionDataset(str(file), test_mode=True),
        COCOScores(outfile=tmp_path / "predictions.json"),
    )
    metric.dataset_meta = dataset.metainfo
    for info in map(dataset.get_data_info, range(len(dataset))):
        boxes = torch.tensor([box["bbox"] for box in info["instances"]]).view(-1, 4).repeat(4, 1)
        labels = torch.tensor(
            [box["bbox_label"] for box in info["instances"]], dtype=torch.long
        ).repeat(4)
        boxes += 0.1 * torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        detections = dict(
            bboxes=boxes, labels=labels, scores=torch.rand(len(boxes)).round(decimals=1)
        )
        metric.process(
            {}, [dict(info, ori_shape=(info["height"], info["width"]), pred_instances=detections)]
        )
    actual, expected = (
        metric.evaluate(len(dataset)),
        run_pycocotools(file, tmp_path / "predictions.json"),
    )
    summary = [value for name, value in actual.items() if name.count("/") == 1]
    assert 0.05 < summary[0] < 0.9
    assert summary == pytest.approx([value for value in expected.stats if value >= 0], abs=1e-9)
    by_class = expected.eval["precision"][..., 0, -1].mean((0, 1))
    assert [v for name, v in actual.items() if "_AP/" in name] == pytest.approx(
        by_class[by_class >= 0].tolist()
    )


def test_no_detections_give_zero_ap(shapes):
    dataset, metric = DetectionDataset(str(shapes / "annotations/instances_val.json")), COCOScores()
    metric.dataset_meta = dataset.metainfo
    no_detections = dict(
        bboxes=torch.zeros(0, 4), labels=torch.zeros(0).long(), scores=torch.zeros(0)
    )
    metric.process(
        {}, [dict(dataset.get_data_info(0), ori_shape=(128, 128), pred_instances=no_detections)]
    )
    assert metric.evaluate(1)["coco/bbox_mAP"] == 0


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@given(seed=st.integers(0, 999), image_count=st.integers(1, 4))
def test_segmentation_metrics_match_scikit_learn(seed, image_count):
    """Class 2 is only in the ground truth, class 3 is only predicted, and class 4 is unused."""
    rng, metric = np.random.default_rng(seed), FCNMetric()
    metric.dataset_meta = dict(classes=list("abcde"))
    ground_truth, predicted = (
        rng.choice(labels, (image_count, 1, 6, 7)) for labels in ([0, 1, 1, 2, 255], [0, 1, 3])
    )
    for pair in zip(ground_truth, predicted):
        maps = (dict(sem_seg=torch.from_numpy(labels)) for labels in pair)
        metric.process({}, [dict(zip(["gt_sem_seg", "pred_sem_seg"], maps))])
    assert not metric.results
    actual, pixels = (
        metric.evaluate(image_count),
        (ground_truth[ground_truth != 255], predicted[ground_truth != 255]),
    )
    assert actual["seg/pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*pixels))
    assert actual["seg/mean_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pixels))
    assert actual["seg/mean_iu"] == pytest.approx(metrics.jaccard_score(*pixels, average="macro"))
    assert actual["seg/frequency_weighted_iu"] == pytest.approx(
        metrics.jaccard_score(*pixels, average="weighted")
    )


@pytest.mark.parametrize("object_count", [100, 150, 400])
def test_exact_detections_give_ap_1_for_any_object_count(object_count):
    boxes = [[12.0 * n, 0, 12.0 * n + 10, 10] for n in range(object_count)]
    ground_truth = [dict(bbox=box, bbox_label=0, ignore_flag=0, area=100) for box in boxes]
    detections = dict(bboxes=torch.tensor(boxes), labels=torch.zeros(object_count).long())
    detections["scores"] = torch.rand(object_count)
    metric = COCOScores()
    metric.dataset_meta = dict(classes=["cell"])
    metric.process(
        {},
        [dict(img_id=1, ori_shape=(10, 5000), instances=ground_truth, pred_instances=detections)],
    )
    values = metric.evaluate(1)
    assert values["coco/bbox_mAP"] == values["coco/bbox_AP/cell"] == pytest.approx(1)
    assert ("coco/bbox_AR_100" in values) == (object_count == 100)


def evaluate_half_recall(metric, class_name):
    """Evaluate one image with two objects, of which one is detected exactly."""
    boxes = [[0.0, 0, 10, 10], [20.0, 0, 30, 10]]
    instances = [dict(bbox=box, bbox_label=0, ignore_flag=0, area=100) for box in boxes]
    detections = dict(
        bboxes=torch.tensor(boxes[:1]), labels=torch.tensor([0]), scores=torch.ones(1)
    )
    metric.dataset_meta = dict(classes=[class_name])
    sample = dict(img_id=1, ori_shape=(10, 30), instances=instances, pred_instances=detections)
    metric.process({}, [sample])
    return metric.evaluate(1)


@pytest.mark.parametrize("kwargs", [{}, dict(eval_mode="area"), dict(eval_mode="11points")])
def test_each_voc_key_has_one_formula(kwargs):
    """Precision is 1 up to recall 0.5, which includes 6 of the 11 points."""
    expected = {"pascal_voc/mAP": 0.5, "pascal_voc/mAP_11_points": 6 / 11}
    assert evaluate_half_recall(VOCScores(**kwargs), "nut") == pytest.approx(expected)


def test_console_table_escapes_control_characters_and_surrogates():
    name, metric = "a\x1b[2J\n\ud800猫", COCOScores()
    result = collect_result([metric], evaluate_half_recall(metric, name), "val")
    assert result.metrics[f"coco/bbox_AP/{name}"] == pytest.approx(51 / 101)
    assert r"| a\x1b[2J\n\ud800猫 | 0.505 |" in str(result)


def test_result_lists_finite_values_of_upstream_metrics():
    result = collect_result([object()], dict(ap=0.25, empty=float("nan"), note="text"), "test")
    assert result.metrics == dict(ap=0.25)
    assert result.tables == {"Metrics on the test split": [["metric", "value"], ["ap", "0.250"]]}
