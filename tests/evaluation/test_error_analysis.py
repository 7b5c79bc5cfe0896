import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdeform.evaluation.detections import Detections, EvaluatedImage
from mmdeform.evaluation.error_analysis import analyze_detection_errors

BOX, SHIFTED_BOX, DISTANT_BOX = [0, 0, 20, 20], [3, 0, 23, 20], [50, 50, 70, 70]


def create_image(objects, detections):
    """`objects` are (box, label, ignore flag), and `detections` are (box, label, score)."""
    ground_truth = [
        dict(bbox=list(box), bbox_label=label, ignore_flag=flag, area=400)
        for box, label, flag in objects
    ]
    boxes, labels, scores = ([row[index] for row in detections] for index in range(3))
    boxes = np.array(boxes, float).reshape(-1, 4)
    arrays = Detections(boxes, np.array(scores, float), np.array(labels, int), None)
    return EvaluatedImage(0, (100, 100), ground_truth, arrays, [], {})


def test_confusion_matrix_matches_within_class_first():
    """Each detection overlaps the object of the other class more than the same-class object."""
    objects = [(BOX, 0, 0), (SHIFTED_BOX, 1, 0)]
    image = create_image(objects, [(SHIFTED_BOX, 0, 0.9), (BOX, 1, 0.8)])
    errors = analyze_detection_errors([image], 2)
    assert errors.best.f1 == 1 and not errors.worst_images
    assert errors.confusion.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_confusion_matrix_matches_remaining_boxes_across_classes():
    images = [
        create_image([(BOX, 0, 0), (DISTANT_BOX, 1, 0)], [(BOX, 1, 0.9), (SHIFTED_BOX, 1, 0.8)]),
        create_image([(BOX, 0, 0), (DISTANT_BOX, 1, 1)], [(BOX, 0, 0.5), (DISTANT_BOX, 1, 0.9)]),
    ]
    errors = analyze_detection_errors(images, 2)
    assert errors.confusion.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert [image.error_count for image in errors.worst_images] == [4]


@pytest.mark.parametrize(
    ("scores", "expected"), [((0.9, 0.5), 0.7), ((0.5004, 0.5), 0.5002), ((-0.5,), -0.5)]
)
def test_threshold_keeps_only_the_true_positive(scores, expected):
    detections = [(box, 0, score) for box, score in zip((BOX, DISTANT_BOX), scores)]
    errors = analyze_detection_errors([create_image([(BOX, 0, 0)], detections)], 1)
    assert errors.best.threshold == expected and errors.best.f1 == 1


def test_image_without_detections_has_only_false_negatives():
    errors = analyze_detection_errors([create_image([(BOX, 0, 0)], [])], 1)
    assert errors.best.f1 == 0 and errors.confusion.tolist() == [[0, 1], [0, 0]]


@given(seed=st.integers(0, 999))
def test_confusion_matrix_gives_precision_and_recall_of_best_f1(seed):
    rng = np.random.default_rng(seed)

    def create_boxes(last_values):
        corners = rng.uniform(0, 12, (len(last_values), 2)).tolist()
        return [
            ([x, y, x + 20, y + 20], int(rng.integers(3)), value)
            for (x, y), value in zip(corners, last_values)
        ]

    images = [
        create_image(
            create_boxes([0, 1, 0, 0]), create_boxes(rng.random(rng.integers(1, 9)).round(1))
        )
        for _ in range(4)
    ]
    errors = analyze_detection_errors(images, 3)
    confusion = errors.confusion
    assert confusion[:-1].sum() == 12
    assert confusion.trace() / 12 == pytest.approx(errors.best.recall)
    assert confusion.trace() == pytest.approx(errors.best.precision * confusion[:, :-1].sum())
