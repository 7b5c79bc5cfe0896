"""YOLO datasets: layouts, path resolution, class files and label rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import (
    CLASSES,
    EXPECTED_BOXES,
    OBJECTS,
    build_dataset,
    read_boxes,
    read_errors,
    read_split,
    write_image,
    write_text,
)
from helpers import read_json, run_training
from operator_helpers import get_reference_path
from PIL import Image

from mmdeform.datasets.bit_depth import compute_intensity_range
from mmdeform.datasets.discovery import find_sources
from mmdeform.datasets.formats import read_annotations
from mmdeform.datasets.validation import collect_data_warnings
from mmdeform.errors import DataError
from mmdeform.utils.output_files import OutputWriter

YAML = "train: {}\nval: {}\nnc: 3\nnames: [no, 007, café]\n"
CLASS_LIST = "\n".join(CLASSES) + "\n"
LIST_ONLY = {"classes.txt": CLASS_LIST}
ULTRALYTICS_LAYOUT = dict(images="images/{split}/{stem}.jpg", labels="labels/{split}/{stem}.txt")
FLAT_LAYOUT = dict(images="{split}/{stem}.jpg", labels="{split}/{stem}.txt")


def format_box(label, x1, y1, x2, y2, number_format="{}"):
    values = (x1 + x2) / 160, (y1 + y2) / 100, (x2 - x1) / 80, (y2 - y1) / 50
    return " ".join([str(label), *map(number_format.format, values)])


def format_polygon(label, x1, y1, x2, y2):
    return f"{label} {x1 / 80} {y1 / 50} {x2 / 80} {y1 / 50} {x1 / 80} {y2 / 50}"


def write_yolo(
    root,
    images="{split}/images/{stem}.jpg",
    labels="{split}/labels/{stem}.txt",
    files=None,
    format_row=format_box,
    edit_text=lambda text: text,
):
    """The default layout is Roboflow's. The image without objects has no label file."""
    for split in ("train", "valid"):
        for stem, objects in OBJECTS.items():
            write_image(root / images.format(split=split, stem=stem))
            if text := "".join(f"{format_row(label, *box)}\n" for label, box in objects):
                write_text(root / labels.format(split=split, stem=stem), edit_text(text))
    roboflow_yaml = YAML.format("../train/images", "../valid/images") + "test: ../test/images"
    for name, text in ({"data.yaml": roboflow_yaml} if files is None else files).items():
        write_text(root / name, text if name == "data.yaml" else edit_text(text))


VARIANTS = dict(
    roboflow={},
    polygons=dict(format_row=format_polygon),
    ultralytics=dict(
        ULTRALYTICS_LAYOUT,
        files={
            "parts.yaml": "path: ../datasets/parts\ntrain: images/train\nval: images/valid\ntest:\n"
            "names:\n  1: 007\n  0: no\n  2: café\n",
            "model.yaml": "nc: 80\nbackbone: []",
        },
    ),
    windows_paths=dict(
        files={"data.yaml": "\ufeff" + YAML.format(r"D:\me\train\images", r"D:\me\valid")}
    ),
    class_list=dict(ULTRALYTICS_LAYOUT, files=LIST_ONLY),
    class_lists_in_label_directories=dict(
        ULTRALYTICS_LAYOUT,
        files={f"labels/{split}/classes.txt": CLASS_LIST for split in ("train", "valid")},
    ),
    shorter_class_list=dict(files=LIST_ONLY | {"train/labels/classes.txt": "no\n007"}),
    nc_and_class_list=dict(files=LIST_ONLY | {"data.yaml": "train: train\nval: valid\nnc: 3"}),
    labels_beside_images=dict(FLAT_LAYOUT, files=LIST_ONLY | {"train/README.txt": "Version 2"}),
    darknet=dict(
        images="obj_{split}_data/{stem}.jpg",
        labels="obj_{split}_data/{stem}.txt",
        files={"obj.names": CLASS_LIST}
        | {
            f"{split}.txt": "".join(f"data/obj_{split}_data/{stem}.jpg\n" for stem in OBJECTS)
            for split in ("train", "valid")
        },
    ),
    crlf_and_bom=dict(
        files=LIST_ONLY, edit_text=lambda text: "\ufeff" + text.replace("\n", "\r\n")
    ),
    cr=dict(files=LIST_ONLY, edit_text=lambda text: text.replace("\n", "\r")),
    whitespace=dict(edit_text=lambda text: "\n" + text.replace("\n", " \n\n").replace(" ", "\t ")),
    exponents=dict(format_row=lambda label, *box: format_box(f"{label}.0", *box, "{:+.6E}")),
    uppercase=dict(
        images="{split}/Images/{stem}.JPG", labels="{split}/Labels/{stem}.TXT", files=LIST_ONLY
    ),
    keypoints=dict(
        format_row=lambda *row: format_box(*row) + " 0.5 0.5 2",
        files={"data.yaml": YAML.format("train", "valid") + "kpt_shape: [1, 3]"},
    ),
    box_track_ids=dict(format_row=lambda *row: format_box(*row) + " 7"),
    polygon_track_ids=dict(format_row=lambda *row: format_polygon(*row) + " 0"),
    duplicate_rows=dict(edit_text=lambda text: text * 3),
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_expected_boxes(variant, tmp_path):
    write_yolo(tmp_path, **VARIANTS[variant])
    assert read_boxes(tmp_path) == EXPECTED_BOXES == read_boxes(tmp_path, "val")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("train/labels/a.txt", "\n3 .5 .5 .1 .1", "a.txt: line 2: class index 3 is out of range"),
        ("train/labels/a.txt", "0.5 .5 .5 .1 .1", "class index 0.5"),
        ("train/labels/a.txt", "0 40 25 10 10", "must be fractions from 0 to 1, got 40"),
        ("train/labels/a.txt", "0 nan .5 .1 .1", "must be fractions"),
        ("train/labels/a.txt", "0 0,5 0,5 0,1 0,1", "'0,5'"),
        ("train/labels/a.txt", "0 .5 .5 .1 .1 .9", "has 6 values"),
        ("train/labels/a.txt", "0 .5 .5 -.1 .1", "invalid box"),
        ("train/labels/README.txt", "0 .5 .5 .1 .1", "has no image with this name"),
        ("train/images/a.png", "", "expected one image and one label file"),
        ("data.yaml", YAML.format("train", "elsewhere/val"), "val is elsewhere/val"),
        ("data.yaml", YAML.format("/a/train", "/b/train"), "/a/train and /b/train both resolve"),
        ("data.yaml", "train: train\nnc: 4\nnames: [a, b, c]", "nc is 4"),
        ("data.yaml", "train: train\nnc: 1000000000", "`nc` must be an integer below"),
        ("data.yaml", "train: train\nnames: {1: a, 2: b, 3: c}", "must be 0 to 2"),
        ("data.yaml", "train: {a: b}\nnames: [a, b, c]", "`train` must be a path"),
        ("data.yaml", "names: [a", "invalid YAML"),
    ],
)
def test_invalid_file_is_reported(file, text, message, tmp_path):
    write_yolo(tmp_path)
    write_text(tmp_path / file, text)
    assert message in read_errors(tmp_path)


@pytest.mark.parametrize("file", ["classes.txt", "train/labels/classes.txt", "train/x.names"])
def test_class_file_conflict_names_both_files(file, tmp_path):
    write_yolo(tmp_path)
    write_text(tmp_path / file, "007\nno\ncafé")
    errors = read_errors(tmp_path)
    assert str(tmp_path / file) in errors and str(tmp_path / "data.yaml") in errors


def test_class_list_conflict_between_subdirectories_is_reported(tmp_path):
    files = {"batch/train/classes.txt": CLASS_LIST, "batch/valid/classes.txt": "007\nno"}
    write_yolo(tmp_path, "batch/{split}/{stem}.jpg", "batch/{split}/{stem}.txt", files)
    with pytest.raises(DataError, match=r"train.classes\.txt, but '007' in .*valid.classes\.txt"):
        read_annotations(tmp_path / "batch")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "train: pets/train\nval: pets/val\nnames: [cat, dog, fox]"),
        ("data.yaml", "names: [cat"),
        ("classes.txt", "cat\ndog\nfox"),
    ],
)
def test_unrelated_class_file_in_ancestor_is_ignored(name, text, tmp_path):
    write_yolo(tmp_path / "parts", files=LIST_ONLY, **ULTRALYTICS_LAYOUT)
    write_text(tmp_path / name, text)
    assert read_boxes(tmp_path / "parts") == EXPECTED_BOXES
    assert read_annotations(tmp_path / "parts/images/train").classes == CLASSES


def test_split_directory_finds_yaml_that_declares_it(tmp_path):
    write_yolo(tmp_path)
    assert read_annotations(tmp_path / "valid/images").classes == CLASSES


def test_existing_path_has_precedence_over_local_suffix(tmp_path):
    write_yolo(tmp_path / "field", files={})
    write_yolo(tmp_path / "lab", files={"data.yaml": YAML.format("train", "../field/valid")})
    assert find_sources(tmp_path / "lab")["val"].files == (tmp_path / "field/valid",)
    assert read_boxes(tmp_path / "lab", "val") == EXPECTED_BOXES
    shutil.rmtree(tmp_path / "field")
    assert find_sources(tmp_path / "lab")["val"].files == (tmp_path / "lab/valid",)


@pytest.mark.parametrize(
    "text",
    [
        "path: ROOT\n" + YAML.format("train/images", "valid/images"),
        YAML.format("ROOT/train/images", "ROOT/valid/images"),
        YAML.format("train.txt", "valid/images"),
    ],
)
def test_copy_that_refers_to_original_dataset_gives_warning(text, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    write_yolo(original, files={"data.yaml": text.replace("ROOT", original.as_posix())})
    write_text(original / "train.txt", "\n".join(map(str, original.glob("train/images/*"))))
    shutil.copytree(original, copy)
    assert collect_data_warnings([read_split(original)], [], CLASSES) == []
    assert str(copy / "train/images") in collect_data_warnings([read_split(copy)], [], CLASSES)[0]


def test_holdout_partitions_count_only_own_dropped_boxes(tmp_path):
    files = {"data.yaml": YAML.format("train", "train")}
    write_yolo(tmp_path, files=files, edit_text=lambda text: f"{text}\n{text}")
    splits = [read_split(tmp_path, name) for name in ("train", "val")]
    assert sum(split.count_dropped_objects()["duplicate"] for split in splits) == 3


@pytest.mark.parametrize("data", ["configs", "configs/parts.yaml"])
def test_yaml_outside_dataset_is_resolved_by_path_key(data, tmp_path):
    write_yolo(tmp_path / "parts", files={})
    write_text(tmp_path / "configs/parts.yaml", "path: ../parts\n" + YAML.format("train", "valid"))
    assert build_dataset(tmp_path / data, "val", []).metainfo["classes"] == tuple(CLASSES)


def test_repeated_train_path_selects_holdout(tmp_path):
    write_yolo(tmp_path, files={"data.yaml": YAML.format("train", "train")})
    assert find_sources(tmp_path)["val"].holdout == "val"


def test_nc_without_names_and_missing_test_directory_are_accepted(tmp_path):
    write_yolo(tmp_path, files={"data.yaml": "train: train\nval: valid\ntest: tset\nnc: 3"})
    split = read_split(tmp_path)
    assert split.count_boxes() == dict(class_0=1, class_1=1, class_2=1)
    assert "test is tset, which does not exist" in split.parts[0].warnings[0]


@pytest.mark.parametrize("stem", ["readme", "classes", "train", "test"])
@pytest.mark.parametrize("layout", [FLAT_LAYOUT, ULTRALYTICS_LAYOUT])
def test_label_file_is_read_regardless_of_name(stem, layout, tmp_path):
    write_yolo(tmp_path, files=LIST_ONLY, **layout)
    for path in list(tmp_path.rglob("a.*")):
        path.rename(path.with_stem(stem))
    assert read_boxes(tmp_path)[stem] == EXPECTED_BOXES["a"]


def test_image_list_reports_label_file_without_image(tmp_path):
    image_list = "./train/images/a.jpg\n./train/images/b.jpg"
    write_yolo(
        tmp_path, files={"data.yaml": YAML.format("train.txt", "valid"), "train.txt": image_list}
    )
    (tmp_path / "train/labels/b.txt").rename(tmp_path / "train/labels/b.jpg.txt")
    assert "b.jpg.txt" in read_errors(tmp_path)


def test_image_ids_are_unique_across_directories(tmp_path):
    write_yolo(tmp_path, files={"data.yaml": YAML.format("train", "[train, valid]")})
    image_ids = [image.id for image in read_split(tmp_path, "val").images]
    assert image_ids == [f"{split}/{stem}" for split in ("train", "valid") for stem in OBJECTS]


@pytest.mark.parametrize(
    ("orientation", "exif", "size"),
    [(3, None, (80, 50)), (6, None, (50, 80)), (6, "stored", (80, 50))],
)
def test_coordinates_refer_to_upright_image_by_default(orientation, exif, size, tmp_path):
    write_yolo(tmp_path)
    write_image(tmp_path / "train/images/a.jpg", orientation=orientation)
    assert read_split(tmp_path, exif=exif).images[0].size == size
    assert read_errors(tmp_path) == ""


def test_prediction_output_in_image_directory_is_excluded(tmp_path):
    write_yolo(tmp_path)
    content = (tmp_path / "train/images/a.jpg").read_bytes()
    OutputWriter("predict").write_file(tmp_path / "train/images/pictures/d.jpg", content)
    assert read_boxes(tmp_path) == EXPECTED_BOXES


def test_fallback_labels_are_read_and_unassigned_directory_is_reported(tmp_path):
    write_yolo(tmp_path, files=LIST_ONLY, **ULTRALYTICS_LAYOUT)
    (tmp_path / "labels/train/a.txt").rename(tmp_path / "images/train/a.txt")
    (tmp_path / "labels/train/b.txt").rename(tmp_path / "labels/b.txt")
    write_text(tmp_path / "images/train/a.json", json.dumps(dict(shapes=[])))
    for name in ("images", "labels"):
        shutil.copytree(tmp_path / name / "valid", tmp_path / name / "batch2")
    assert read_boxes(tmp_path) == EXPECTED_BOXES
    (warning,) = collect_data_warnings([read_split(tmp_path)], [], CLASSES)
    assert warning.endswith(f"in no split and are not used: {tmp_path / 'images/batch2'}")


def test_annotation_flag_overrides_declared_split(tmp_path):
    write_yolo(tmp_path)
    shutil.copytree(tmp_path / "valid", tmp_path / "night")
    source = find_sources(tmp_path, dict(val=Path("night/images")))["val"]
    assert (source.files, source.class_file) == (
        (tmp_path / "night/images",),
        tmp_path / "data.yaml",
    )


def test_unsupported_layout_error_describes_contents(tmp_path):
    write_yolo(tmp_path, files={})
    errors = read_errors(tmp_path)
    assert f"{Path('train/images')}: 3 .jpg" in errors and "add a classes.txt" in errors


def test_neu_det_boxes_match_voc_version():
    yolo, voc = (
        read_boxes(root) | read_boxes(root, "val")
        for root in map(get_reference_path, ("data/neu-det-yolo", "data/neu-det"))
    )
    assert len(yolo) == 72
    for stem, objects in yolo.items():
        assert [name for name, _ in objects] == [name for name, _ in voc[stem]]
        corners = [[box.expected for _, box in boxes] for boxes in (objects, voc[stem])]
        np.testing.assert_allclose(*corners, atol=1.001)


def test_training_reports_metrics_by_class_name(tmp_path):
    write_yolo(tmp_path / "data")
    run_training(tmp_path / "data", tmp_path / "run", "train_cfg.max_epochs=1")
    assert "coco/bbox_AP/café" in read_json(tmp_path / "run/metrics.json")


@pytest.mark.parametrize("layout", [FLAT_LAYOUT, ULTRALYTICS_LAYOUT])
def test_ancestor_named_annotations_does_not_change_image_directory(layout, tmp_path):
    write_yolo(tmp_path / "annotations/parts", files=LIST_ONLY, **layout)
    (tmp_path / "images").mkdir()
    assert read_boxes(tmp_path / "annotations/parts") == EXPECTED_BOXES


def test_intensity_range_covers_small_objects_and_rare_16_bit_images(tmp_path, monkeypatch):
    monkeypatch.setattr("mmdeform.datasets.split._INTENSITY_SAMPLE_COUNT", 1)
    write_yolo(tmp_path)
    pixels = np.random.default_rng(0).integers(7700, 7750, (200, 200), np.uint16)
    pixels[98:103, 98:103], pixels[100, 100] = 9000, 65535  # An object, and a hot pixel in it.
    Image.fromarray(pixels).save(tmp_path / "train/images/d.png")
    write_text(tmp_path / "train/labels/d.txt", "0 .5 .5 .03 .03")
    assert compute_intensity_range(read_split(tmp_path).read_16_bit_images()) == (7700, 9000)
