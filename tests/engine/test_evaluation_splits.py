"""Metrics belong to the split, the classes and the model that the run reports."""

import shutil

import pytest
from helpers import (
    capture_error,
    edit_json,
    read_json,
    read_logged_scalars,
    run_successfully,
    run_training,
    write_config,
)

import mmdeform
from mmdeform.config import read_config
from mmdeform.datasets import reading
from mmdeform.datasets.synthetic import write_shapes
from mmdeform.engine import SafeRunner
from mmdeform.errors import DataError, UserError

ONE_EPOCH = "train_cfg.max_epochs=1"


def read_evaluated_image_ids(directory):
    return {entry["image_id"] for entry in read_json(directory / "predictions.json")}


def create_test_command(trained_work_dir, dataset, work_dir):
    return "test", trained_work_dir / "epoch_4.pth", "--data", dataset, "--work-dir", work_dir


def reverse_categories(content):
    for category in content["categories"]:
        category["id"] = 4 - category["id"]
    for annotation in content["annotations"]:
        annotation["category_id"] = 4 - annotation["category_id"]
    content["categories"].reverse()


def test_default_split_is_test_split_if_labelled(trained_work_dir, shapes_copy, tmp_path):
    write_shapes(shapes_copy, dict(test=3))
    command = create_test_command(trained_work_dir, shapes_copy, tmp_path)
    for flags, split, image_count in (
        ([], "test", 3),
        (["--split", "val"], "val", 5),
        (["--split", "train"], "train", 8),
        (["--val-ann", "annotations/instances_test.json"], "test", 3),
    ):
        output = run_successfully(*command, *flags).out
        assert f"on the {split} split" in output and "also training images" not in output
        assert len(read_evaluated_image_ids(tmp_path)) == image_count
    edit_json(shapes_copy / "annotations/instances_test.json", lambda c: c.pop("annotations"))
    assert "on the val split" in run_successfully(*command).out
    assert "has no labels" in capture_error(*command, "--split", "test")
    assert "(no labels)" in run_successfully("check", shapes_copy).out


def test_training_images_in_test_split_are_reported(trained_work_dir, shapes_copy, tmp_path):
    write_shapes(shapes_copy, dict(test=3))
    command = create_test_command(trained_work_dir, shapes_copy, tmp_path)
    shutil.copy(trained_work_dir / "data/train/0100.png", shapes_copy / "test/0001.png")
    assert "1 of 3 evaluation images are also training images" in run_successfully(*command).out
    shutil.copy(shapes_copy / "train/0001.png", shapes_copy / "test/0002.png")
    output = run_training(shapes_copy, tmp_path / "run", ONE_EPOCH).out
    assert "1 of 3 evaluation images are also training images" in output


def test_no_best_checkpoint_is_selected_on_test_split(shapes_copy, tmp_path):
    (shapes_copy / "annotations/instances_val.json").unlink()
    write_shapes(shapes_copy, dict(test=3))
    assert "on the test split" in run_training(shapes_copy, tmp_path, ONE_EPOCH).out
    assert not any(tmp_path.glob("best_*"))
    assert "has no val split" in capture_error("test", tmp_path / "epoch_1.pth", "--split", "val")


def test_adding_images_moves_no_training_image_into_holdout(shapes_copy, tmp_path):
    (shapes_copy / "annotations/instances_val.json").unlink()
    run_training(shapes_copy, tmp_path / "run", ONE_EPOCH)
    training_ids = set(range(1, 9)) - read_evaluated_image_ids(tmp_path / "run")
    (shapes_copy / "annotations/instances_train.json").unlink()
    write_shapes(shapes_copy, dict(train=30))
    mmdeform.evaluate(tmp_path / "run/epoch_1.pth", "demo", data=shapes_copy, work_dir=tmp_path)
    assert read_evaluated_image_ids(tmp_path) > read_evaluated_image_ids(tmp_path / "run")
    assert not read_evaluated_image_ids(tmp_path) & training_ids


def test_unlabelled_test_split_is_replaced_by_holdout(shapes_copy, tmp_path):
    (shapes_copy / "annotations/instances_val.json").unlink()
    write_shapes(shapes_copy, dict(test=3))
    edit_json(shapes_copy / "annotations/instances_test.json", lambda c: c["annotations"].clear())
    assert "val partition" in run_successfully("check", shapes_copy).out
    assert "on the val split" in run_training(shapes_copy, tmp_path, ONE_EPOCH).out
    run_successfully(
        "test", "demo", "--data", shapes_copy, tmp_path / "epoch_1.pth", "--work-dir", tmp_path
    )
    assert read_json(tmp_path / "test/metrics.json") == read_json(tmp_path / "metrics.json")


def test_wrapped_datasets_share_class_order_and_parse_each_file_once(
    shapes, shapes_copy, tmp_path, monkeypatch
):
    edit_json(shapes_copy / "annotations/instances_train.json", reverse_categories)
    text = f"""
part = dict(_base_.train_dataloader.dataset, ann_file="annotations/instances_train.json")
parts = [dict(part, data_root=root) for root in {[str(shapes), str(shapes_copy)]!r}]
parts[1] = dict(type="RepeatDataset", times=1, dataset=parts[1])
train_dataloader = dict(dataset=dict(_delete_=True, type="ConcatDataset", datasets=parts))
val_dataloader = dict(dataset=dict(ann_file={str(shapes / "annotations/instances_val.json")!r}))
work_dir = {str(tmp_path)!r}"""
    parsed_files, read_annotations = [], reading.read_annotations

    def record_and_read(file, *args):
        parsed_files.append(file)
        return read_annotations(file, *args)

    monkeypatch.setattr(reading, "read_annotations", record_and_read)
    cfg = read_config(write_config(tmp_path / "user.py", text))
    dataset = SafeRunner.from_cfg(cfg).train_dataloader.dataset
    instances = [dataset.get_data_info(index)["instances"] for index in range(16)]
    assert instances[:8] == instances[8:]
    assert dataset.metainfo["classes"] == ("ring", "star", "cross") and len(parsed_files) == 3


def test_coco_dataset_requires_class_order_of_checkpoint(trained_work_dir, shapes_copy, tmp_path):
    path, checkpoint = (
        shapes_copy / "annotations/instances_val.json",
        trained_work_dir / "epoch_4.pth",
    )
    text = f"""
images = dict(img={str(shapes_copy / "val")!r})
dataset = dict(type="CocoDataset", ann_file={str(path)!r}, data_prefix=images)
test_dataloader = dict(dataset=dataset)
test_evaluator = dict(_delete_=True, type="CocoMetric", ann_file={str(path)!r})"""
    config = write_config(tmp_path / "user.py", text)
    expected = mmdeform.evaluate(checkpoint, config, work_dir=tmp_path)
    actual = mmdeform.evaluate(checkpoint, data=shapes_copy, work_dir=tmp_path)
    assert actual["coco/bbox_mAP_50"] == pytest.approx(expected["coco/bbox_mAP_50"], abs=1e-3)
    edit_json(path, reverse_categories)
    with pytest.raises(DataError, match="would assign wrong labels"):
        mmdeform.evaluate(checkpoint, config, work_dir=tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.rpn_head.anchor_generator.scales", [6, 9]),
        ("model.data_preprocessor.bgr_to_rgb", False),
        ("model.roi_head.bbox_head.bbox_coder.target_means", [0.0, 0.0, 1.0, 1.0]),
    ],
)
def test_incompatible_config_is_rejected_unless_overridden(key, value, trained_work_dir, tmp_path):
    checkpoint, config = trained_work_dir / "epoch_4.pth", tmp_path / "user.py"
    read_config(trained_work_dir / "demo.py", {key: value}).dump(config)
    with pytest.raises(UserError, match=f"{key} is "):
        mmdeform.Predictor(checkpoint, config)
    assert f"{key} is " in capture_error("test", config, checkpoint, "--work-dir", tmp_path)
    metrics = mmdeform.evaluate(checkpoint, config, cfg_options={key: value}, work_dir=tmp_path)
    assert metrics != read_json(trained_work_dir / "metrics.json")


def test_added_deformable_layer_keeps_metrics(trained_work_dir, tmp_path):
    neck = dict(type="Deformable", base_type="Conv5Neck", deform=dict(layers="conv"))
    config = write_config(tmp_path / "user.py", f"model = dict(neck={neck!r})")
    checkpoint, data = trained_work_dir / "epoch_4.pth", trained_work_dir / "data"
    metrics = mmdeform.evaluate(checkpoint, config, data=data, work_dir=tmp_path)
    assert metrics == pytest.approx(read_json(trained_work_dir / "metrics.json"), abs=1e-3)


def test_subset_without_objects_is_rejected(trained_work_dir, shapes_copy, tmp_path):
    def remove_boxes_of_first_image(content):
        content["annotations"] = [box for box in content["annotations"] if box["image_id"] != 1]

    edit_json(shapes_copy / "annotations/instances_val.json", remove_boxes_of_first_image)
    flags = "--data", shapes_copy, "--work-dir", tmp_path, "--cfg-options"
    message = capture_error(
        "test", trained_work_dir / "epoch_4.pth", *flags, "test_dataloader.dataset.indices=1"
    )
    assert "has a ground-truth object" in message and not (tmp_path / "metrics.json").exists()


def test_logger_does_not_average_metrics_of_classes_named_like_losses(
    trained_work_dir, shapes_copy, tmp_path
):
    def rename_classes(content):
        for category, name in zip(content["categories"], ("lip gloss", "time", "grad_norm")):
            category["name"] = name

    for path in shapes_copy.glob("annotations/*.json"):
        edit_json(path, rename_classes)
    run_training(shapes_copy, tmp_path, f"load_from={trained_work_dir / 'epoch_4.pth'}")
    metrics = read_json(tmp_path / "metrics.json")
    del metrics["score_threshold"]  # The evaluator does not return it.
    assert {name: read_logged_scalars(tmp_path, name)[-1] for name in metrics} == pytest.approx(
        metrics
    )


def test_inspect_applies_options_to_stored_config(trained_work_dir):
    option = "model.backbone.strides=(1,2,2,1)"
    assert (
        "| 16 "
        in run_successfully(
            "inspect", trained_work_dir / "epoch_4.pth", "--cfg-options", option
        ).out
    )


def test_check_warns_of_class_only_in_test_split(shapes_copy):
    write_shapes(shapes_copy, dict(test=5))
    path = shapes_copy / "annotations/instances_test.json"
    edit_json(path, lambda content: content["categories"][0].update(name="bird"))
    assert "only the test split has the classes bird" in run_successfully("check", shapes_copy).out
