"""labelme datasets: layouts, shape types, holes, ignore regions and flags."""

import base64
import io
import json
import math

import numpy as np
import pytest
from dataset_helpers import (
    EXPECTED_BOXES,
    IMAGE_SIZE,
    build_dataset,
    read_boxes,
    read_errors,
    read_split,
    write_image,
    write_text,
)
from helpers import read_json, run_training
from PIL import Image

from mmdeform.datasets.image_io import read_sample_image


def create_shape(label, shape_type, points, **fields):
    return dict(label=label, shape_type=shape_type, points=points, **fields)


def create_square(label, start, stop, **fields):
    return create_shape(label, "rectangle", [[start, start], [stop, stop]], **fields)


def create_rectangle(label, x1, y1, x2, y2):
    return [create_shape(label, "rectangle", [[x2, y1], [x1, y2]])]


def create_quadrilateral(label, x1, y1, x2, y2):
    return [create_shape(label, "quadrilateral", [[x1, y1], [x2, y1], [x2, y2], [x1, y2]])]


def create_group(label, x1, y1, x2, y2):
    parts = [[x1, y1], [x1 + 3, y1], [x1, y1 + 3]], [[x2, y2], [x2 - 3, y2], [x2, y2 - 3]]
    return [create_shape(label, "polygon", part, group_id=0) for part in parts]


def write_labelme(
    root, create_shapes=create_rectangle, encoding="utf-8", images=".", suffix=".json"
):
    for split in ("train", "val"):
        for stem, objects in EXPECTED_BOXES.items():
            write_image(root / split / images / f"{stem}.jpg")
            shapes = [shape for label, box in objects for shape in create_shapes(label, *box)]
            content = dict(shapes=shapes, imagePath=f"{images}\\{stem}.jpg", imageData=None)
            content.update(imageWidth=IMAGE_SIZE[0], imageHeight=IMAGE_SIZE[1])
            write_text(root / split / f"{stem}{suffix}", json.dumps(content, indent=2), encoding)


def load_sample(root, *shapes):
    """Return the sample of an image with `shapes`, with its `gt_seg_map`."""
    for split in ("train", "val"):
        write_image(root / split / "a.jpg")
        write_text(root / split / "a.json", json.dumps(dict(shapes=shapes)))
    return build_dataset(root, "train", ["LoadSegMap"])[0]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        dict(create_shapes=create_group),
        dict(create_shapes=create_quadrilateral),
        dict(create_shapes=lambda *args: create_rectangle(*args) * 2),
        dict(encoding="utf-8-sig", suffix=".JSON"),
        dict(encoding="utf-16"),
        dict(images="photos"),
    ],
)
def test_variant_gives_expected_boxes(variant, tmp_path):
    write_labelme(tmp_path, **variant)
    assert read_boxes(tmp_path) == EXPECTED_BOXES == read_boxes(tmp_path, "val")


def test_wrapper_directory_keeps_splits(tmp_path):
    write_labelme(tmp_path / "export")
    write_text(tmp_path / "README.md", "")
    assert read_boxes(tmp_path, "val") == EXPECTED_BOXES


def test_class_directory_named_train_is_not_split(tmp_path):
    write_labelme(tmp_path)
    (tmp_path / "val").rename(tmp_path / "bus")
    write_text(tmp_path / "settings.json", "{}")
    assert sum(len(read_split(tmp_path, split).images) for split in ("train", "val")) == 6


def test_existing_image_path_has_precedence_over_same_stem(tmp_path):
    write_labelme(tmp_path, images="../originals")
    (tmp_path / "train/a.png").touch()
    assert read_split(tmp_path).images[0].path == str(tmp_path / "originals/a.jpg")


def test_renamed_image_is_matched_by_stem(tmp_path):
    write_labelme(tmp_path)
    for path in list(tmp_path.glob("train/a.*")):
        path.rename(path.with_stem("test"))
    assert read_boxes(tmp_path)["test"] == EXPECTED_BOXES["a"]


@pytest.mark.parametrize("orientation", [3, 6])
def test_ambiguous_orientation_defaults_to_upright(orientation, tmp_path):
    exif, pixels = Image.Exif(), np.arange(64, dtype=np.uint8).reshape(8, 8)
    exif[0x0112] = orientation
    write_labelme(tmp_path)
    Image.fromarray(pixels).save(tmp_path / "train/0.png", exif=exif)
    write_text(tmp_path / "train/0.json", json.dumps(dict(shapes=[], imageWidth=8, imageHeight=8)))
    image = read_sample_image(build_dataset(tmp_path, "train", []).get_data_info(0))
    np.testing.assert_array_equal(image[..., 0], np.rot90(pixels, 2 if orientation == 3 else -1))


def test_shapes_without_area_and_images_without_json_are_counted(tmp_path):
    write_labelme(tmp_path)
    write_image(tmp_path / "train/unlabelled.jpg")
    shapes = [create_shape("no", "circle", [[30, 20], [36, 28]])]
    shapes += [create_shape("no", name, [[0, 0], [9, 9]]) for name in ("line", "polygon")]
    write_text(tmp_path / "train/c.json", json.dumps(dict(shapes=shapes)))
    assert read_boxes(tmp_path)["c"] == [("no", [20, 10, 40, 30])]
    split = read_split(tmp_path)
    assert split.count_dropped_objects() == {"a point or a line": 2}
    assert split.parts[0].warnings[0].startswith("1 image(s)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (dict(shapes=[create_shape("no", "polygon", [[0, 0], [math.nan, 1], [2, 2]])]), "finite"),
        (dict(shapes=[create_shape("no", "rectangle", [[0, 0]])]), "'rectangle' with 1 point"),
        (dict(shapes=[create_square(" ", 0, 5)]), "shape 1: missing 'label'"),
        (
            dict(shapes=[create_shape("no", "mask", [[0, 0], [1, 1]], mask="")]),
            "c.json: shape 1: mask",
        ),
        (dict(shapes=[], imageWidth=50, imageHeight=50), "annotated as 50×50"),
        (dict(shapes=[], imagePath="a.jpg"), "a.jpg, but the file is named after"),
        ([], "not a labelme file"),
    ],
)
def test_invalid_file_is_reported(content, message, tmp_path):
    write_labelme(tmp_path)
    write_text(tmp_path / "train/c.json", json.dumps(content))
    assert message in read_errors(tmp_path)


def test_background_shape_is_hole_in_earlier_shapes_only(tmp_path):
    shapes = [("washer", 4.25, 44), ("_background_", 14, 34), ("pin", 20, 28)]
    sample = load_sample(tmp_path, *(create_square(*shape) for shape in shapes))
    assert sample["gt_seg_map"].diagonal()[[2, 8, 16, 24]].tolist() == [0, 2, 0, 1]
    washer = sample["instances"][0]
    assert (washer["bbox"], washer["area"]) == ([4.25, 4.25, 44, 44], 40**2 - 20**2)


def test_background_shape_shrinks_box(tmp_path):
    background = create_shape("_background_", "rectangle", [[20, 0], [80, 50]])
    sample = load_sample(
        tmp_path, create_square("nut", 10, 30), create_square("nut", 32, 40), background
    )
    assert [instance["bbox"] for instance in sample["instances"]] == [[10, 10, 20, 30]]


def test_later_shape_is_drawn_on_top(tmp_path):
    shapes = [("a", 0, 10, 1), ("b", 5, 40, None), ("a", 35, 45, 1)]
    sample = load_sample(
        tmp_path, *(create_square(*shape[:3], group_id=shape[3]) for shape in shapes)
    )
    assert sample["gt_seg_map"].diagonal()[[2, 7, 20, 37]].tolist() == [1, 2, 2, 1]


def test_ignore_region_applies_to_every_class(tmp_path):
    shapes = [("a", 0, 10), ("b", 10, 20), ("__ignore__", 15, 40)]
    sample = load_sample(tmp_path, *(create_square(*shape) for shape in shapes))
    assert sample["gt_seg_map"].diagonal()[[5, 12, 17, 30]].tolist() == [1, 2, 255, 255]
    ignored = [instance for instance in sample["instances"] if instance["ignore_flag"]]
    assert [(item["bbox_label"], item["bbox"]) for item in ignored] == [
        (label, [15, 15, 40, 40]) for label in (0, 1)
    ]
    assert read_split(tmp_path).count_boxes() == dict(a=1, b=1)


@pytest.mark.parametrize(
    ("fields", "ignore_flag", "pixel_label"),
    [
        (dict(flags=dict(difficult=False, occluded=True)), 0, 1),
        (dict(flags=dict(iscrowd=True)), 1, 1),
        (dict(flags=dict(ignore=True)), 1, 255),
        (dict(difficult=True, flags=None), 1, 255),
    ],
)
def test_shape_flags_select_ignore_mode(fields, ignore_flag, pixel_label, tmp_path):
    sample = load_sample(tmp_path, create_square("nut", 0, 10, **fields))
    assert sample["instances"][0]["ignore_flag"] == ignore_flag
    assert sample["gt_seg_map"][5, 5] == pixel_label


def test_mask_shape_is_exact_and_clipped_to_image(tmp_path):
    pixels = np.random.default_rng(0).integers(2, size=(10, 20), dtype=np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    shape = create_shape(
        "nut", "mask", [[70.7, -2], [89.7, 7]], mask=base64.b64encode(png.getvalue()).decode()
    )
    sample = load_sample(tmp_path, shape)
    np.testing.assert_array_equal(sample["gt_seg_map"], np.pad(pixels[2:, :10], [(0, 42), (70, 0)]))
    assert sample["instances"][0]["bbox"] == [70, 0, 80, 8]


def test_training_accepts_holes_and_ignore_regions(tmp_path):
    shapes = [("nut", 4, 34), ("_background_", 14, 24), ("__ignore__", 36, 48)]
    load_sample(tmp_path / "data", *(create_square(*shape) for shape in shapes))
    run_training(tmp_path / "data", tmp_path / "run", "train_cfg.max_epochs=1")
    metric_names = read_json(tmp_path / "run/metrics.json")
    assert [name for name in metric_names if "bbox_AP/" in name] == ["coco/bbox_AP/nut"]
