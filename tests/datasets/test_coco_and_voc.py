"""COCO and VOC datasets: each variant gives the same boxes, or an error that names the cause."""

import copy
import json
import re
from pathlib import Path
from unicodedata import normalize
from urllib.parse import quote

import numpy as np
import pytest
import torch
from dataset_helpers import build_dataset, read_errors, read_split
from helpers import capture_error, run_command, run_successfully
from operator_helpers import get_reference_path
from PIL import Image

from mmdeform.datasets import DetectionDataset
from mmdeform.datasets.discovery import find_sources
from mmdeform.datasets.validation import collect_data_warnings, collect_leakage_warnings
from mmdeform.errors import DataError, UserError
from mmdeform.evaluation import COCOScores, VOCScores

BOXES = {
    "a": [("cat", [2, 3, 12, 13]), ("Ünï dog", [20, 5, 35, 25])],
    "bé 2": [("Ünï dog", [0, 0, 9, 9])],
    "c": [],
}
CLASSES = ("cat", "Ünï dog")


def write_images(directory, suffix=".jpg"):
    directory.mkdir(parents=True, exist_ok=True)
    for name in BOXES:
        Image.new("RGB", (40, 30)).save(directory / f"{name}{suffix}")


def create_coco_content():
    objects = [(id, name, box) for id, boxes in enumerate(BOXES.values(), 1) for name, box in boxes]
    return dict(
        images=[
            dict(id=id, file_name=f"{n}.jpg", width=40, height=30) for id, n in enumerate(BOXES, 1)
        ],
        categories=[dict(id=id, name=name) for id, name in enumerate(CLASSES, 1)],
        annotations=[
            dict(
                id=id,
                image_id=image,
                category_id=CLASSES.index(name) + 1,
                bbox=[x, y, r - x, b - y],
            )
            for id, (image, name, (x, y, r, b)) in enumerate(objects, 1)
        ],
    )


def write_coco(
    root,
    content=None,
    file="annotations/instances_{}2017.json",
    images="{}2017",
    splits=("train", "val"),
    encoding="utf-8",
):
    for split in splits:
        write_images(root / images.format(split))
        path = root / file.format(split)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content or create_coco_content(), ensure_ascii=False), encoding)


def write_voc(root, edit=lambda text: text, suffix=".jpg", lists=("train", "val"), line="{}\n"):
    write_images(root / "JPEGImages", suffix)
    for directory in ("Annotations", "ImageSets/Main"):
        (root / directory).mkdir(parents=True)
    for name, boxes in BOXES.items():
        text = "<annotation><size><width>40</width><height>30</height></size>"
        for label, box in boxes:
            corners = "".join(
                f"<{tag}>{v + 1}</{tag}>" for tag, v in zip(["xmin", "ymin", "xmax", "ymax"], box)
            )
            text += f"<object><name>{label}</name><difficult>0</difficult>"
            text += f"<bndbox>{corners}</bndbox></object>"
        (root / f"Annotations/{name}.xml").write_bytes(edit(f"{text}</annotation>").encode())
    for split in lists:
        (root / f"ImageSets/Main/{split}.txt").write_bytes(
            "".join(map(line.format, BOXES)).encode()
        )


def create_coco_writer(edit, **layout):
    def write_dataset(root):
        content = create_coco_content()
        edit(content)
        write_coco(root, content, **layout)

    return write_dataset


def create_field_editor(section, **changes):
    def edit_content(content):
        for entry in content[section]:
            entry.update({key: change(entry.get(key)) for key, change in changes.items()})

    return edit_content


def renumber_from_zero(content):
    for section in content:
        create_field_editor(section, id=lambda id: id - 1)(content)
    create_field_editor("annotations", image_id=lambda id: id - 1, category_id=lambda id: id - 1)(
        content
    )


def convert_numbers_to_strings(content):
    create_field_editor("images", id=str, width=str, height=str)(content)
    create_field_editor(
        "annotations", category_id=str, bbox=lambda box: list(map(str, box)), iscrowd=lambda _: "0"
    )(content)


def reverse_category_ids(content):
    create_field_editor("categories", id=lambda id: 9 - id, name=str.upper)(content)
    create_field_editor("annotations", category_id=lambda id: 9 - id)(content)


def add_roboflow_parent(content):
    create_field_editor("categories", supercategory=lambda _: "cat")(content)
    content["categories"].insert(0, dict(id=0, name="cat", supercategory="none"))


def convert_to_label_studio(content):
    renumber_from_zero(content)
    create_field_editor(
        "images", file_name=lambda name: f"..\\..\\label-studio\\data\\upload\\1/{name}"
    )(content)


def convert_to_labelme(content):
    content["categories"].insert(0, dict(id=0, name="_background_"))
    create_field_editor("images", file_name=lambda name: f"JPEGImages\\{name}")(content)


def create_voc_writer_without_tag(tag):
    return lambda root: write_voc(root, lambda text: re.sub(f"<{tag}>.*?</{tag}>", "", text))


def write_voc_in_subdirectories(root):
    write_voc(root, lists=())
    for file in (root / "Annotations/a.xml", root / "JPEGImages/a.jpg"):
        (file.parent / "day 2").mkdir()
        file.rename(file.parent / "day 2" / file.name)


VARIANTS = {
    "coco": write_coco,
    "ids from 0": create_coco_writer(renumber_from_zero),
    "strings": create_coco_writer(convert_numbers_to_strings),
    "categories in another order and case": create_coco_writer(reverse_category_ids),
    "repeated annotation ids": create_coco_writer(
        create_field_editor("annotations", id=lambda _: 7)
    ),
    "no sizes": create_coco_writer(
        create_field_editor("images", width=lambda _: None, height=lambda _: 0)
    ),
    "bom": lambda root: write_coco(root, encoding="utf-8-sig"),
    "utf-16": lambda root: write_coco(root, encoding="utf-16"),
    "roboflow": create_coco_writer(
        add_roboflow_parent,
        file="{}/_annotations.coco.json",
        images="{}",
        splits=("train", "valid", "test"),
    ),
    "cvat": lambda root: write_coco(
        root, None, "annotations/instances_{}.json", "images/{}", ("Train", "Validation")
    ),
    "cvat, one task": lambda root: write_coco(
        root, None, "annotations/instances_{}.json", "images/{}", ["default"]
    ),
    "label studio": create_coco_writer(
        convert_to_label_studio, file="result.json", images="images", splits=[""]
    ),
    "labelme": create_coco_writer(
        convert_to_labelme, file="annotations.json", images="JPEGImages", splits=[""]
    ),
    "duplicate annotations": create_coco_writer(
        lambda content: content["annotations"].extend(list(content["annotations"]))
    ),
    "voc with duplicate objects": lambda root: write_voc(
        root, lambda text: re.sub("<object>.*</object>", r"\g<0>\g<0>", text)
    ),
    "voc": write_voc,
    "vocdevkit": lambda root: write_voc(root / "VOCdevkit/VOC2007", lists=("trainval", "test")),
    "voc with a namespace": lambda root: write_voc(
        root, lambda text: text.replace("<annotation>", '<annotation xmlns="urn:voc">')
    ),
    "voc from label studio": lambda root: (
        write_voc(root, lists=()),
        (root / "JPEGImages").rename(root / "images"),
    ),
    "voc directory per split": lambda root: [
        write_voc(root / split, lists=()) for split in ("train", "val")
    ],
    "voc in subdirectories": write_voc_in_subdirectories,
    "voc with upper-case lists": lambda root: (
        write_voc(root),
        [file.rename(file.with_suffix(".TXT")) for file in list(root.rglob("*.txt"))],
    ),
    "upper-case json": lambda root: write_coco(root, file="annotations/instances_{}2017.JSON"),
    "split in directory name": lambda root: write_coco(root, None, "{}/valves.json", "{}"),
    "decomposed accents": create_coco_writer(
        create_field_editor("categories", name=lambda n: normalize("NFD", n))
    ),
    "no-break spaces and NULs": create_coco_writer(
        create_field_editor("categories", name=lambda n: n.replace(" ", "\xa0") + "\0")
    ),
    "urls": create_coco_writer(
        create_field_editor("images", file_name=lambda name: f"/data/upload/1/{quote(name)}")
    ),
    "voc with no lists": lambda root: write_voc(root, lists=()),
    "voc with decimals": lambda root: write_voc(
        root, lambda text: re.sub(r"(\d)<", r"\1.0<", text)
    ),
    "voc with no difficult": create_voc_writer_without_tag("difficult"),
    "voc with no size": create_voc_writer_without_tag("size"),
    "voc with png": lambda root: write_voc(root, suffix=".PNG"),
    "voc from windows": lambda root: write_voc(
        root, lambda text: "\ufeff" + text, line="{} \r\n\r\n"
    ),
}


def open_split(root, split, **kwargs):
    return build_dataset(root, split, ["PackDetInputs"], test_mode=True, **kwargs)


def evaluate_ground_truth(dataset, metric):
    """Return the metrics of predictions that equal `BOXES`."""
    metric.dataset_meta = dataset.metainfo
    for packed in (dataset[index] for index in range(len(dataset))):
        sample = packed["data_samples"].to_dict()
        boxes = BOXES[re.split(r"[/\\]", sample["img_path"])[-1][:-4]]
        sample["pred_instances"] = dict(
            bboxes=torch.tensor([box for _, box in boxes]).view(-1, 4),
            labels=torch.tensor([CLASSES.index(name) for name, _ in boxes], dtype=torch.long),
            scores=torch.ones(len(boxes)),
        )
        metric.process({}, [sample])
    return metric.evaluate(len(dataset))


@pytest.mark.parametrize("variant", VARIANTS)
def test_ground_truth_has_map_1_in_every_variant(variant, tmp_path):
    VARIANTS[variant](tmp_path)
    original_paths = sorted(tmp_path.rglob("*"))
    splits = [
        open_split(tmp_path, split, metainfo=dict(classes=CLASSES)) for split in ("train", "val")
    ]
    assert {name.casefold() for name in splits[0].split.classes} == {"cat", "ünï dog"}
    assert sum(map(len, splits)) == (3 if splits[0].split.source.holdout else 6)
    if splits[0].split.source.holdout:
        assert not set(splits[0].split.images) & set(splits[1].split.images)
    assert evaluate_ground_truth(splits[0], COCOScores())["coco/bbox_mAP"] == pytest.approx(1)
    if "voc" in variant:
        assert evaluate_ground_truth(splits[0], VOCScores())["pascal_voc/mAP"] == pytest.approx(1)
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_uppercase_xml_suffix_is_read(tmp_path):
    write_voc(tmp_path, lists=())
    (tmp_path / "Annotations/a.xml").rename(tmp_path / "Annotations/a.XML")
    assert sum(len(open_split(tmp_path, split)) for split in ("train", "val")) == 3


def test_subset_is_evaluated_on_its_own_ground_truth(tmp_path):
    write_coco(tmp_path)
    assert evaluate_ground_truth(open_split(tmp_path, "val", indices=[1]), COCOScores())[
        "coco/bbox_mAP"
    ] == pytest.approx(1)


def test_unlisted_class_raises_unless_dropped(tmp_path):
    write_coco(tmp_path)
    with pytest.raises(DataError, match="Ünï dog.*CAT"):
        open_split(tmp_path, "val", metainfo=dict(classes=["CAT"]))
    dataset = open_split(
        tmp_path, "val", metainfo=dict(classes=["CAT"]), drop_unlisted_classes=True
    )
    assert dataset.get_cat_ids(0) == [0]


def test_all_errors_are_reported_before_training(tmp_path):
    content = create_coco_content()
    box = content["annotations"][0]
    content["images"] += [dict(id=9, file_name="gone.jpg"), copy.copy(content["images"][0])]
    content["images"][1]["width"] = 41
    invalid_fields = (
        dict(image_id=77),
        dict(category_id=55),
        dict(bbox=[1, 2, 3]),
        dict(bbox=[5, 5, -2, 2]),
    )
    content["annotations"] += [box | fields for fields in invalid_fields]
    write_coco(tmp_path / "data", content)
    expected = [
        "instances_val2017.json: images[3] (id 9): gone.jpg is not in",
        "instances_train2017.json: images[4] (id 1): duplicate image id",
        "annotations[3] (id 1): no image has id 77",
        "annotations[4] (id 1): no category has id 55",
        "annotations[5] (id 1): bbox must be",
        "annotations[6] (id 1): invalid box x=5, y=5, width=-2",
        "bé 2.jpg: annotated as 41×30, but the image is 40×30",
    ]
    checked = run_command("check", tmp_path / "data")
    assert checked.status == 1
    for output in (
        checked.out,
        capture_error("train", "demo", "--data", tmp_path / "data", "--work-dir", tmp_path / "w"),
    ):
        assert [line for line in expected if line not in output] == []


@pytest.mark.parametrize(
    ("box", "message"),
    [([0.1, 0.2, 0.5, 0.3], "fractions of the image"), ([20, 15, 35, 25], "not corners")],
)
def test_unsupported_coordinate_convention_is_rejected(box, message, tmp_path):
    content = create_coco_content()
    content["annotations"] = [content["annotations"][0] | dict(bbox=box)] * 12
    write_coco(tmp_path, content)
    with pytest.raises(DataError, match=message):
        open_split(tmp_path, "train")


def test_check_counts_kept_and_dropped_boxes(tmp_path):
    content = create_coco_content()
    content["annotations"] += [
        content["annotations"][0] | dict(bbox=box) for box in ([3, 3, 0, 5], [50, 0, 5, 5])
    ]
    write_coco(tmp_path, content)
    report = json.loads(run_successfully("check", tmp_path, "--json").out)
    assert report["train"]["boxes"] == report["val"]["boxes"] == {"cat": 1, "Ünï dog": 2}
    assert report["train"]["dropped"] == {"zero size": 1, "outside the image": 1}
    assert report["train"]["empty_images"] == 1
    assert report["val"].keys() == report["train"].keys()
    assert report["train"]["anchors"]["box_sizes"]["p50"] == pytest.approx(10 * 600 / 30)
    assert "dropped: zero size" in run_successfully("check", tmp_path).out


def test_check_warns_of_absolute_paths_to_original_of_copy(tmp_path):
    content = create_coco_content()
    for image in content["images"]:
        image["file_name"] = str(tmp_path / "original/images" / image["file_name"])
    for name in ("original", "copy"):
        write_coco(tmp_path / name, content, "annotations/{}.json", "images")
        output = run_successfully("check", tmp_path / name, "--json").out
        assert ("If the dataset was copied" in output) == (name == "copy")


def test_check_warns_of_empty_class_duplicate_image_and_leakage(tmp_path):
    content = create_coco_content()
    content["categories"].append(dict(id=3, name="cats"))
    content["images"].append(content["images"][0] | dict(id=4))
    write_coco(tmp_path / "unzipped", content)
    warnings = json.loads(run_successfully("check", tmp_path, "--json").out)["train"]["warnings"]
    for warning, part in zip(
        warnings, ["classes cats", "listed twice", "also training images"], strict=True
    ):
        assert part in warning


def test_rotated_cvat_box_is_converted_to_its_bounds(tmp_path):
    content = create_coco_content()
    content["annotations"][1]["attributes"] = dict(rotation=90)
    write_coco(tmp_path, content)
    box = open_split(tmp_path, "val").get_data_info(0)["instances"][1]["bbox"]
    assert box == pytest.approx([17.5, 7.5, 37.5, 22.5])


def test_check_reports_truncated_image(shapes_copy):
    path = shapes_copy / "train/0002.png"
    path.write_bytes(path.read_bytes()[:2000])
    result = run_command("check", shapes_copy)
    assert result.status == 1 and "0002.png: cannot read the image" in result.out


def test_xml_entities_are_never_expanded(tmp_path):
    write_voc(
        tmp_path, lambda text: '<!DOCTYPE a [<!ENTITY e "cat">]>' + text.replace("cat", "&e;")
    )
    with pytest.raises(DataError, match=r"a\.xml: declares XML entities"):
        open_split(tmp_path, "train")


def test_ambiguous_split_requires_annotation_flag(tmp_path):
    write_coco(tmp_path, splits=("train", "val", "val_hard"))
    assert "several candidates for the val split" in capture_error("check", tmp_path)
    result = run_successfully(
        "check", tmp_path, "--val-ann", "annotations/instances_val_hard2017.json"
    )
    assert "instances_val_hard2017" in result.out and "partition" not in result.out


def test_bccd_voc_and_coco_versions_have_equal_instances():
    root = get_reference_path("data/bccd")
    for split, images in (("train", 292), ("val", 72)):
        voc, coco = (
            open_split(r, split, metainfo=dict(classes=["WBC", "RBC", "Platelets"]))
            for r in (root, root / "coco")
        )
        assert len(voc) == len(coco) == images
        for index in range(images):
            np.testing.assert_equal(
                voc.get_data_info(index)["instances"], coco.get_data_info(index)["instances"]
            )


@pytest.mark.parametrize("declaration", ["", '<?xml version="1.0" encoding="gb2312"?>'])
def test_unsupported_xml_encoding_is_reported(declaration, tmp_path):
    write_voc(tmp_path)
    file = tmp_path / "Annotations/a.xml"
    file.write_bytes((declaration + file.read_text("utf-8").replace("Ünï", "狗")).encode("gb2312"))
    with pytest.raises(DataError, match=r"a\.xml: .* encoding .* save it as UTF-8"):
        open_split(tmp_path, "train")


def test_error_for_image_set_outside_its_dataset_names_the_expected_directory(tmp_path):
    write_voc(tmp_path / "voc")
    list_file = (tmp_path / "voc/ImageSets/Main/val.txt").rename(tmp_path / "val.txt")
    result = run_command("check", tmp_path / "voc", "--val-ann", list_file)
    assert result.status == 1
    assert "Move a VOC list into its dataset's ImageSets/Main" in result.out


def test_image_set_name_may_end_in_number(tmp_path):
    write_voc(tmp_path)
    for file in (tmp_path / "Annotations/c.xml", tmp_path / "JPEGImages/c.jpg"):
        file.rename(file.with_stem("a 1"))
    for line, image in (("a 1", "a 1"), ("a -1", "a")):
        (tmp_path / "ImageSets/Main/val.txt").write_text(line)
        assert open_split(tmp_path, "val").get_data_info(0)["img_id"] == image


@pytest.mark.parametrize(
    ("names", "classes"), [(("K", "k"), ("K", "k")), (("bat", "bat"), ("bat (id 1)", "bat (id 2)"))]
)
def test_categories_with_equivalent_names_remain_distinct(names, classes, tmp_path):
    content = create_coco_content()
    for category, name in zip(content["categories"], names):
        category["name"] = name
    write_coco(tmp_path, content)
    assert open_split(tmp_path, "val").metainfo["classes"] == classes
    assert open_split(tmp_path, "val", metainfo=dict(classes=classes[::-1])).get_cat_ids(0) == [
        1,
        0,
    ]


def test_voc_names_are_case_insensitive_unless_one_file_has_both(tmp_path):
    write_voc(tmp_path)
    file = tmp_path / "Annotations/bé 2.xml"
    file.write_text(file.read_text("utf-8").replace("Ünï dog", "CAT"), "utf-8")
    assert len(open_split(tmp_path, "val").metainfo["classes"]) == 2
    file = tmp_path / "Annotations/a.xml"
    file.write_text(file.read_text("utf-8").replace("Ünï dog", "CAT"), "utf-8")
    assert open_split(tmp_path, "val").metainfo["classes"] == ("CAT", "cat")


def test_ignore_flag_is_kept_and_cvat_brush_mask_is_not_crowd(tmp_path):
    content = create_coco_content()
    brush = dict(iscrowd=1, attributes=dict(occluded=False), segmentation=dict(counts=[1200]))
    content["annotations"][0]["ignore"] = 1
    content["annotations"][1].update(brush)
    write_coco(tmp_path, content)
    instances = open_split(tmp_path, "train").get_data_info(0)["instances"]
    assert [instance["ignore_flag"] for instance in instances] == [1, 0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (create_field_editor("annotations", iscrowd=lambda _: 1), "every box is marked as a crowd"),
        (lambda content: content["annotations"].clear(), "the split has no boxes"),
    ],
)
def test_dataset_without_targets_is_rejected(edit, message, tmp_path):
    create_coco_writer(edit)(tmp_path)
    assert message in run_command("check", tmp_path).out
    assert message in capture_error(
        "train", "demo", "--data", tmp_path, "--work-dir", tmp_path / "w"
    )


def test_image_that_resizes_to_zero_pixels_is_reported(tmp_path):
    content = create_coco_content()
    content["images"][2].update(width=4000, height=1)
    write_coco(tmp_path, content, splits=["train"])
    Image.new("RGB", (4000, 1)).save(tmp_path / "train2017/c.jpg")
    assert "c.jpg: resizing 4000×1" in run_command("check", tmp_path, "--config", "demo").out


@pytest.mark.parametrize(
    ("lists", "overrides", "expected"),
    [
        ("train val test trainval", {}, "trainval test test"),
        ("train val test trainval", dict(train="train"), "train val test"),
        ("train val test trainval", dict(val="val"), "train val test"),
        ("train val test", {}, "train val test"),
        ("train val trainval", {}, "train val"),
        ("train test", {}, "train test test"),
    ],
)
def test_voc_image_sets_are_selected_without_overlap(lists, overrides, expected, tmp_path):
    write_voc(tmp_path, lists=lists.split())
    overrides = {split: Path(f"ImageSets/Main/{name}.txt") for split, name in overrides.items()}
    sources = find_sources(tmp_path, overrides)
    actual = [
        sources[split].files[0].stem for split in ("train", "val", "test") if split in sources
    ]
    assert actual == expected.split()


@pytest.mark.parametrize(
    ("options", "transform", "message"),
    [
        (dict(backend_args=dict(backend="petrel")), {}, "backend_args"),
        ({}, dict(backend_args=dict(backend="petrel")), "backend_args=.* is not supported"),
        ({}, dict(color_type="unchanged"), "color_type='unchanged' is not supported"),
    ],
)
def test_unsupported_loading_option_is_rejected(options, transform, message, shapes):
    pipeline = [dict(type="LoadImageFromFile", **transform)]
    with pytest.raises(UserError, match=message):
        DetectionDataset(
            str(shapes / "annotations/instances_val.json"), pipeline=pipeline, **options
        )


def test_grayscale_color_type_loads_one_channel(shapes):
    pipeline = [dict(type="LoadImageFromFile", color_type="grayscale")]
    dataset = DetectionDataset(str(shapes / "annotations/instances_val.json"), pipeline=pipeline)
    assert dataset[0]["img"].shape == (128, 128)


def test_coco_file_named_like_image_is_discovered(tmp_path):
    write_coco(tmp_path, None, "{}.json", "{}")
    Image.new("RGB", (4, 4)).save(tmp_path / "val.jpg")
    assert find_sources(tmp_path)["val"].files == (tmp_path / "val.json",)


@pytest.mark.parametrize("image_id", [None, [1], "\ud800"])
def test_invalid_image_id_is_reported(image_id, tmp_path):
    content = create_coco_content()
    content["annotations"][0]["image_id"] = image_id
    write_coco(tmp_path)
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(content))
    assert b"annotations[0] (id 1)" in read_errors(tmp_path).encode()


def test_coco_ignore_fields_and_reserved_categories_apply_to_pixels(tmp_path):
    content = create_coco_content()
    content["categories"] += [dict(id=3, name="__ignore__"), dict(id=4, name="_background_")]
    entries = [(1, 0, 10, {}), (4, 2, 4, {}), (3, 10, 15, {}), (1, 15, 20, dict(ignore=1))]
    entries += [(2, 20, 25, dict(attributes=dict(difficult=True))), (2, 25, 30, dict(iscrowd=1))]
    content["annotations"] = [
        dict(fields, image_id=1, category_id=category_id, bbox=[low, low, high - low, high - low])
        | dict(segmentation=[[low, low, high, low, high, high, low, high]])
        for category_id, low, high, fields in entries
    ]
    write_coco(tmp_path, content)
    dataset = build_dataset(tmp_path, "train", ["LoadSegMap"])
    labels = dataset[0]["gt_seg_map"].diagonal()[[1, 3, 12, 17, 22, 27]]
    assert (dataset.metainfo["classes"], labels.tolist()) == (CLASSES, [1, 0, 255, 255, 255, 2])


def test_leakage_warning_compares_file_contents(tmp_path):
    write_coco(tmp_path)
    for split, stem, last_byte in [("train", "a", 1), ("val", "a", 2), ("val", "c", 1)]:
        (tmp_path / f"{split}2017/{stem}.jpg").write_bytes(bytes(10_000) + bytes([last_byte]))
    (tmp_path / "val2017/bé 2.jpg").write_bytes(b"unique")
    (warning,) = collect_leakage_warnings([read_split(tmp_path)], [read_split(tmp_path, "val")])
    assert "1 of 3 evaluation images" in warning and warning.endswith("c.jpg")


def test_no_break_space_does_not_make_voc_names_case_sensitive(tmp_path):
    write_voc(tmp_path, lambda text: text.replace("cat", "Ünï\xa0dog"))
    split = read_split(tmp_path)
    assert (split.count_boxes(), split.case_sensitive_keys) == ({"Ünï dog": 3}, set())


def test_coco_file_with_another_name_is_used_only_for_missing_split(tmp_path):
    write_coco(tmp_path, splits=["train"])
    for name in ("train_backup", "my_val", "person_keypoints_val2017"):
        write_coco(tmp_path, file=f"annotations/{name}.json", splits=["val"])
    names = {split: source.files[0].stem for split, source in find_sources(tmp_path).items()}
    assert names == dict(train="instances_train2017", val="my_val")


@pytest.mark.parametrize("file", ["{}.json", "{}/_annotations.coco.json"])
def test_coco_file_in_no_split_is_reported(file, tmp_path):
    write_coco(tmp_path, None, file, "{}", ("train", "val", "batch2"))
    (warning,) = collect_data_warnings([read_split(tmp_path)], [], CLASSES)
    assert warning.endswith(f"are not used: {tmp_path / file.format('batch2')}")


@pytest.mark.parametrize(
    ("file", "prefix", "unrelated_directory"),
    [
        ("{}.json", "", "../train"),
        ("annotations/instances_{}.json", "", "annotations/train"),
        ("{}.json", "images/", "train"),
    ],
)
def test_coco_ignores_unrelated_images_with_same_names(file, prefix, unrelated_directory, tmp_path):
    edit = create_field_editor("images", file_name=lambda name: prefix + name)
    create_coco_writer(edit, file=file, images="images")(root := tmp_path / "data")
    write_images(root / unrelated_directory)
    assert read_split(root).images[0].path == str(root / "images/a.jpg")


def test_relative_annotation_path_that_exists_twice_is_rejected(tmp_path, monkeypatch):
    for root in (tmp_path, tmp_path / "data"):
        write_coco(root, None, "{}.json", "{}")
    monkeypatch.chdir(tmp_path / "data")
    assert find_sources(Path(), dict(val=Path("val.json")))["val"].files == (Path("val.json"),)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"both .*val\.json and .*data.val\.json exist"):
        find_sources(Path("data"), dict(val=Path("val.json")))
