import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData, PixelData
from PIL import Image

from mmdeform.evaluation.detections import Detections, EvaluatedImage
from mmdeform.evaluation.result import DetectionDetails, EvaluatedMask, SegmentationDetails
from mmdeform.visualization.labels import format_class_label, format_class_legend, format_label
from mmdeform.visualization.predictions import (
    blend_segmentation,
    draw_prediction,
    get_class_color,
    get_segmentation_palette,
)
from mmdeform.visualization.report.confusion import MAX_CLASSES, merge_rare_classes
from mmdeform.visualization.report.detection import render_detection_section
from mmdeform.visualization.report.rendering import render_page
from mmdeform.visualization.report.segmentation import render_segmentation_section

NAMES = [
    "$\\frac$",
    "_<b>&amp;",
    "a\x00\x1b\nb",
    "\ud800\uffff",
    "猫",
    "{{ 7 * 7 }}",
    "x" * 2_000_000,
]
LABELS = np.arange(len(NAMES))


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "$\\frac$ \x01<i>.png"
    Image.new("RGB", (40, len(NAMES))).save(path)
    return dict(img_path=str(path))


def extract_svg_texts(page):
    """Parse each SVG in `page` as strict XML, and return the content of its text elements."""
    documents = re.findall(r"svg\+xml;base64,([^\"]*)", page)
    roots = [ElementTree.fromstring(base64.b64decode(document)) for document in documents]
    return {element.text.strip() for root in roots for element in root.iterfind(".//{*}text")}


def test_special_characters_in_names_stay_text_in_report(source):
    boxes = np.array([[5.0 * label, 0, 5 * label + 5, 5] for label in LABELS])
    objects = [
        dict(bbox=box, bbox_label=label, ignore_flag=0, area=25)
        for label, box in enumerate(boxes.tolist())
    ]
    detections = Detections(boxes, np.ones(len(NAMES)), np.minimum(LABELS, 3), None)
    image = EvaluatedImage(1, (7, 40), objects, detections, [], source)
    label_map = np.tile(LABELS.astype(np.uint8)[:, None], 40)
    mask = EvaluatedMask(0.5, source, label_map, label_map[::-1])
    sections = [
        render_detection_section(DetectionDetails(NAMES, [image])),
        render_segmentation_section(SegmentationDetails(NAMES, np.eye(7, dtype=int), [mask])),
    ]
    page = render_page("<b>\x1b\udcff", sections).decode()
    assert r"<title>&lt;b&gt;\x1b\udcff</title>" in page and page.count("<img") == 5
    assert "<b>" not in page and "\x00" not in page and r"#4 is \ud800\uffff" not in page
    expected = {"$\\frac$", "_<b>&amp;", r"a\x00\x1b b", r"\ud800\uffff", "猫", "{{ 7 * 7 }}"}
    assert expected <= extract_svg_texts(page) and "#5 is 猫" in page


def test_special_characters_in_names_do_not_break_prediction_image():
    boxes = torch.tensor([[0.0, 0, 9, 6]]).repeat(len(NAMES), 1)
    sample = DetDataSample(
        pred_instances=InstanceData(bboxes=boxes, scores=torch.ones(7), labels=torch.arange(7)),
        pred_sem_seg=PixelData(sem_seg=torch.arange(8).repeat(1, 8, 4)),
    )
    image = draw_prediction(np.zeros((8, 32, 3), np.uint8), sample, NAMES)
    assert image.width == 512 and 128 < image.height < 256


def test_long_labels_keep_distinct_suffixes():
    first, second = (format_label(f"{'surface_defect_' * 4}{index}") for index in range(2))
    assert first != second and len(first) < 30


def test_unrenderable_class_has_same_number_in_label_and_legend():
    assert format_class_label("环", ["a", "环"]) == "#2"
    assert format_class_legend(["a", "环"]) == "In the images, #2 is 环."


def test_class_named_background_keeps_its_mask_value_and_color():
    expected_colors = [(0, 0, 0), get_class_color(0), get_class_color(1)]
    palette = get_segmentation_palette(["nut", "background"], has_boxes=True)
    assert palette == list(zip(["background", "nut", "background"], expected_colors))


def test_ignored_pixels_differ_from_background():
    canvas = Image.new("RGB", (2, 1))
    assert blend_segmentation(canvas, np.array([[0, 255]], np.uint8), [(0, 0, 0)]) == {0, 255}
    assert canvas.getpixel((0, 0)) != canvas.getpixel((1, 0))


@pytest.mark.parametrize("background_count", [0, 1])
def test_merged_confusion_matrix_keeps_errors_off_diagonal(background_count):
    counts = np.random.default_rng(0).integers(0, 9, (60 + background_count,) * 2)
    merged, classes, predicted_classes = merge_rare_classes(counts, [*map(str, range(60))])
    assert merged.shape == (len(classes), len(predicted_classes))
    assert len(classes) == MAX_CLASSES + background_count and merged.sum() == counts.sum()
    assert merged.diagonal()[:MAX_CLASSES].sum() == counts.diagonal()[:60].sum()
    assert merged[0, 1] == counts[int(classes[0]), int(classes[1])]
