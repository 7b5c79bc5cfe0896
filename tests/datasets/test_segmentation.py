import json
import shutil

import numpy as np
import pytest
from dataset_helpers import build_dataset, read_errors, read_split
from helpers import (
    edit_json,
    read_json,
    resolve_training_config,
    run_command,
    run_successfully,
    run_training,
)
from operator_helpers import get_reference_path
from PIL import Image
from pycocotools.coco import COCO

from mmdeform.datasets.bit_depth import compute_intensity_range

LABELS = np.array([[0, 1, 2, 255]] * 3, np.uint8).repeat(12, 0).repeat(12, 1)


def write_masks(root, voc=False, palette=False):
    for split in ("train", "val"):
        images, masks = (
            ("JPEGImages", "SegmentationClass")
            if voc
            else (f"images/{split}", f"annotations/{split}")
        )
        for directory in (images, masks, "ImageSets/Segmentation" if voc else ""):
            (root / directory).mkdir(parents=True, exist_ok=True)
        for name in (f"{split}1", f"{split}2"):
            Image.fromarray(LABELS * 100).save(root / images / f"{name}.jpg")
            mask = Image.fromarray(LABELS)
            if palette:
                mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
            mask.save(root / masks / f"{name}.png")
        if voc:
            (root / f"ImageSets/Segmentation/{split}.txt").write_text(f"{split}1\n{split}2\n")
    if not voc:
        (root / "classes.txt").write_bytes("\ufeffsky\r\nroad\r\ncar\r\n\r\n".encode())


def open_split(root, **kwargs):
    return build_dataset(root, "val", ["LoadSegMap"], masks_first=True, **kwargs)


@pytest.mark.parametrize("voc", [False, True])
@pytest.mark.parametrize("palette", [False, True])
def test_mask_values_are_read_in_every_layout_and_mode(voc, palette, tmp_path):
    write_masks(tmp_path, voc, palette)
    dataset = open_split(tmp_path)
    assert dataset.metainfo["classes"][:2] == (
        ("background", "aeroplane") if voc else ("sky", "road")
    )
    np.testing.assert_array_equal(dataset[1]["gt_seg_map"], LABELS)


def test_classes_map_by_name(tmp_path):
    write_masks(tmp_path)
    labels = open_split(tmp_path, metainfo=dict(classes=["Car", "sky", "road"]))[0]["gt_seg_map"]
    assert labels[0, ::12].tolist() == [1, 2, 0, 255]


def test_ignore_line_in_class_list_maps_value_to_ignore_index(tmp_path):
    write_masks(tmp_path)
    (tmp_path / "classes.txt").write_text("sky\n__ignore__\ncar")
    assert open_split(tmp_path)[0]["gt_seg_map"][0, ::12].tolist() == [0, 255, 1, 255]


def rewrite_masks(root, classes, get_foreground_value):
    write_masks(root)
    (root / "classes.txt").write_text("\n".join(classes))
    for path in root.glob("annotations/*/*.png"):
        Image.fromarray((LABELS > 0).astype(np.uint8) * get_foreground_value(path)).save(path)


def test_value_255_is_foreground_in_binary_masks(tmp_path):
    rewrite_masks(tmp_path, ["intact", "crack"], lambda path: 255)
    np.testing.assert_array_equal(open_split(tmp_path)[0]["gt_seg_map"], LABELS > 0)
    assert (
        json.loads(run_successfully("check", tmp_path, "--json").out)["val"]["pixels"]["crack"]
        == 2592
    )


@pytest.mark.parametrize(
    ("classes", "get_foreground_value", "message"),
    [
        ("abc", lambda path: 255, "must name two classes"),
        ("ab", lambda path: 1 if "val" in path.name else 255, "foreground value is 1"),
    ],
)
def test_ambiguous_value_255_is_rejected(classes, get_foreground_value, message, tmp_path):
    rewrite_masks(tmp_path, classes, get_foreground_value)
    assert message in run_command("check", tmp_path).out
    assert (
        message in run_training(tmp_path, tmp_path / "w", config="small/fcn8s", via=run_command).err
    )


def test_value_255_is_ignored_in_all_splits_if_one_mask_also_has_1(tmp_path):
    rewrite_masks(tmp_path, "ab", lambda path: 255)
    Image.fromarray(np.where(LABELS == 2, 1, LABELS)).save(
        tmp_path / "annotations/train/train1.png"
    )
    cfg = resolve_training_config("small/fcn8s", tmp_path, tmp_path)
    assert cfg.test_dataloader.dataset.white_is_object is False


@pytest.mark.parametrize("tool", ["cvat", "labelme", "earlier labelme"])
def test_cvat_and_labelme_mask_exports_are_read(tool, tmp_path):
    write_masks(tmp_path, voc=True)
    labels = LABELS % 255
    if tool == "cvat":
        lines = "# label:color_rgb:parts:actions", "background:0,0,0::", "a:b:9,8,7::", "c:1,2,3::"
        (tmp_path / "labelmap.txt").write_text("\n".join(lines))
        mask = np.array([[0, 0, 0], [9, 8, 7], [1, 2, 3]], np.uint8)[labels]
    else:
        (tmp_path / "class_names.txt").write_text("_background_\na:b\nc")
        shutil.rmtree(tmp_path / "ImageSets")
        mask = labels
    for path in list(tmp_path.glob("SegmentationClass/*")):
        path.unlink()
        Image.fromarray(mask).save(path.with_suffix(".PNG"))
    if tool == "earlier labelme":
        (tmp_path / "SegmentationClass").rename(tmp_path / "SegmentationClassPNG")
    dataset = open_split(tmp_path)
    assert dataset.metainfo["classes"] == ("background", "a:b", "c")
    np.testing.assert_array_equal(dataset[0]["gt_seg_map"], labels)


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[0, 0, float("nan"), 5, 9, 9]], "NaN or infinite"),
        ([[0, 0, 1e12, 5, 9, 9]], "exceeds 10 times"),
        ([[0, 0, 5, 5, 9, 9, 1]], "odd coordinate count"),
        (dict(size=[128, 128], counts=[5, 10**9]), "sum to 16384"),
        (dict(size=[128, 128], counts="0123"), "sum to 16384"),
        (dict(size=[64, 128], counts=[8192]), "expected [128, 128]"),
        (dict(size=[128, 128]), "expected a list of polygons"),
    ],
)
def test_invalid_segmentation_is_reported_only_if_required(segmentation, message, shapes_copy):
    file = shapes_copy / "annotations/instances_train.json"
    edit_json(file, lambda content: content["annotations"][0].update(segmentation=segmentation))
    assert message in read_errors(shapes_copy, segmentations=True)
    assert read_errors(shapes_copy) == ""


def test_all_invalid_masks_are_reported(tmp_path):
    write_masks(tmp_path)
    Image.fromarray(LABELS[1:]).save(tmp_path / "annotations/train/train1.png")
    Image.fromarray(LABELS | 8).save(tmp_path / "annotations/train/train2.png")
    Image.new("RGB", (48, 36), "red").save(tmp_path / "annotations/val/val1.png")
    (tmp_path / "annotations/val/val2.png").unlink()
    expected = (
        "train1.png does not match",
        "train2.png: has the value(s) 8, 9, 10",
        "val1.png: is a color mask",
        "named val2",
    )
    result = run_training(tmp_path, tmp_path / "w", config="small/fcn8s", via=run_command)
    for output in (run_command("check", tmp_path).out, result.err):
        assert all(part in output for part in expected), output


def test_coco_masks_match_pycocotools_with_polygons_and_crowds():
    root = get_reference_path("data/coco-tiny")
    dataset, coco = open_split(root), COCO(root / "annotations/instances_val2017.json")
    assert any(entry["iscrowd"] for entry in coco.anns.values())
    for sample in (dataset[index] for index in range(len(dataset))):
        expected = np.zeros(sample["ori_shape"], np.uint8)
        for entry in sorted(coco.imgToAnns[sample["img_id"]], key=lambda entry: -entry["area"]):
            name = coco.cats[entry["category_id"]]["name"]
            expected[coco.annToMask(entry) > 0] = dataset.metainfo["seg_classes"].index(name)
        np.testing.assert_array_equal(sample["gt_seg_map"], expected)


SMALL_MODEL_OPTIONS = ["model.backbone.init_cfg=None", "model.backbone.base_channels=8"] + [
    f"{loader}_dataloader.dataset.pipeline.{index}.scale=(64,64)"
    for loader, index in (("train", 2), ("val", 1), ("test", 1))
]
SEGMENTATION_METRICS = {
    f"seg/{name}"
    for name in ("pixel_accuracy", "mean_accuracy", "mean_iu", "frequency_weighted_iu")
}


@pytest.mark.parametrize("masks", [True, False], ids=["mask files", "coco"])
def test_segmentor_trains_evaluates_and_predicts(masks, shapes, tmp_path):
    data = tmp_path / "data" if masks else shapes
    if masks:
        write_masks(data)
        assert (
            json.loads(run_successfully("check", data, "--json").out)["val"]["pixels"]["road"]
            == 2 * 36 * 12
        )
    run_training(data, tmp_path, *SMALL_MODEL_OPTIONS, config="small/fcn8s_dcn")
    checkpoint, metrics = tmp_path / "epoch_2.pth", read_json(tmp_path / "metrics.json")
    assert set(metrics) >= SEGMENTATION_METRICS
    flags = "--data", data, "--work-dir", tmp_path / "t", "--show-dir", tmp_path / "shown"
    run_successfully(
        "test", "small/fcn8s_dcn", checkpoint, *flags, "--cfg-options", *SMALL_MODEL_OPTIONS
    )
    assert read_json(tmp_path / "t/metrics.json") == metrics
    assert len(list((tmp_path / "shown").glob("*.jpg"))) == (2 if masks else 5)
    run_successfully("predict", checkpoint, shapes / "val/0001.png", "--out", tmp_path / "p")
    assert Image.open(tmp_path / "p/masks/0001.png").size == (128, 128)
    names = read_json(tmp_path / "p/predictions.json")["mask_classes"]
    assert names == (["sky", "road", "car"] if masks else ["background", "ring", "star", "cross"])


def test_joint_model_reports_box_and_pixel_metrics(shapes, tmp_path):
    options = (
        "model.neck.in_channels=[16,32,64]",
        "train_dataloader.dataset.pipeline.3.scale=(64,64)",
    )
    run_training(
        shapes,
        tmp_path,
        *SMALL_MODEL_OPTIONS[:2],
        *SMALL_MODEL_OPTIONS[3:],
        *options,
        config="small/rfcn_dcn_fcn",
    )
    assert SEGMENTATION_METRICS | {"coco/bbox_mAP", "seg/iu/background"} <= set(
        read_json(tmp_path / "metrics.json")
    )


def test_mask_class_names_are_normalized(tmp_path):
    write_masks(tmp_path)
    (tmp_path / "classes.txt").write_text("blue\xa0sky\nroad\0\n\u200bcar", "utf-8")
    assert open_split(tmp_path).metainfo["classes"] == ("blue sky", "road", "car")


@pytest.mark.parametrize("name", ["class_names.txt", "annotations/classes.txt"])
def test_mask_class_list_conflict_names_both_files(name, tmp_path):
    write_masks(tmp_path)
    (tmp_path / name).write_text("sky\nroad\ncar")
    assert read_errors(tmp_path) == ""
    (tmp_path / name).write_text("sky\ncar\nroad")
    errors = read_errors(tmp_path)
    assert str(tmp_path / name) in errors and str(tmp_path / "classes.txt") in errors


def test_mask_in_alpha_channel_is_rejected(tmp_path):
    write_masks(tmp_path)
    Image.fromarray(np.dstack([0 * LABELS, LABELS])).save(tmp_path / "annotations/val/val1.png")
    assert "val1.png: only its alpha channel varies" in read_errors(tmp_path)


def test_empty_polygon_is_missing_segmentation(shapes_copy):
    file = shapes_copy / "annotations/instances_train.json"
    edit_json(file, lambda content: content["annotations"][0].update(segmentation=[[]]))
    assert "1 boxes have no segmentation" in read_errors(shapes_copy, segmentations=True)


def test_intensity_range_covers_small_mask_region(tmp_path):
    write_masks(tmp_path)
    pixels = np.random.default_rng(0).integers(7700, 7750, (200, 200), np.uint16)
    pixels[98:103, 98:103] = 9000
    Image.fromarray(pixels).save(tmp_path / "images/train/hot.png")
    Image.fromarray(pixels == 9000).save(tmp_path / "annotations/train/hot.png")
    assert compute_intensity_range(read_split(tmp_path).read_16_bit_images()) == (7700, 9000)
