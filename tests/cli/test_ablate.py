import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import (
    FAST_OPTIONS,
    build_model,
    capture_error,
    edit_json,
    load_weights,
    randomize_offsets,
    read_json,
    run_successfully,
    write_config,
)
from mmdet.registry import MODELS
from PIL import Image

import mmdeform
from mmdeform.analysis.offset_ablation import disable_offsets, find_deformable_layers
from mmdeform.config import read_config
from mmdeform.config.baseline import create_baseline_config
from mmdeform.engine import builders
from mmdeform.engine.hooks.history import Cost
from mmdeform.errors import UserError
from mmdeform.utils.output_files import create_directory_lock


def test_no_offsets_matches_zeroed_offset_weights(trained_work_dir, tmp_path):
    checkpoint = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    for name, value in checkpoint["state_dict"].items():
        if "conv_offset" in name:
            value.zero_()
    torch.save(checkpoint, tmp_path / "zeroed.pth")
    zeroed = mmdeform.evaluate(
        tmp_path / "zeroed.pth", data=trained_work_dir / "data", work_dir=tmp_path / "zeroed"
    )
    run_successfully(
        "test", trained_work_dir / "epoch_4.pth", "--no-offsets", "--work-dir", tmp_path
    )
    assert read_json(tmp_path / "metrics.json") == pytest.approx(zeroed, abs=1e-3)
    partial = mmdeform.evaluate(
        trained_work_dir / "epoch_4.pth", no_offsets=["roi_head"], work_dir=tmp_path
    )
    assert partial not in (zeroed, read_json(trained_work_dir / "metrics.json"))
    flags = "--work-dir", tmp_path, "--no-offsets", "neck"
    assert "backbone.layer4.0.conv2" in capture_error(
        "test", trained_work_dir / "epoch_4.pth", *flags
    )


def test_disable_offsets_keeps_modulation_mask_of_mmcv_layer():
    layer = randomize_offsets(
        MODELS.build(dict(type="DCNv2", in_channels=2, out_channels=2, kernel_size=3)), 1
    )
    image = torch.randn(1, 2, 6, 6)
    mask = layer.conv_offset(image)[:, 18:].sigmoid()
    disable_offsets(layer, True)
    expected = mmdeform.ops.deform_conv2d(image, torch.zeros(1, 18, 4, 4), layer.weight, mask=mask)
    torch.testing.assert_close(layer(image), expected)


@pytest.mark.parametrize(
    ("deformable", "expected_config"),
    [
        ("small/rfcn_dcn", "small/rfcn"),
        ("small/faster_rcnn_dcn", "small/faster_rcnn"),
        ("small/fcn8s_dcn", "small/fcn8s"),
        (
            "mmdet::dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
            "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        ),
        ("faster_rcnn_fpn_dcnv2", "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"),
    ],
)
def test_baseline_matches_non_deformable_config(deformable, expected_config):
    baseline_cfg = create_baseline_config(read_config(deformable))
    with torch.device("meta"):
        baseline = MODELS.build(builders.prepare_model_config(baseline_cfg, pretrained=False))
        expected = build_model(expected_config)
    assert not find_deformable_layers(baseline)
    shapes = [{k: v.shape for k, v in model.state_dict().items()} for model in (baseline, expected)]
    assert shapes[0] == shapes[1]


def test_interrupted_ablation_resumes(shapes, tmp_path):
    command = "ablate", "demo", "--data", shapes, "--seeds", 2, "--work-dir", tmp_path
    command += "--cfg-options", *FAST_OPTIONS, "model.roi_head.bbox_head.deformable=True"
    calls = []

    def interrupt_fourth_epoch(hook, runner):
        calls.append(runner.work_dir)
        if len(calls) == 4:  # In the baseline's second epoch.
            raise KeyboardInterrupt

    with mock.patch("mmdeform.engine.StopOnNaNHook.before_train_epoch", interrupt_fourth_epoch):
        with pytest.raises(AssertionError, match="Interrupted"):
            run_successfully(*command)
        out = run_successfully(*command).out
    assert len(calls) == 4 + 1 + 2 * 2
    assert "AP small" in out and "Parameters" in out
    results = read_json(tmp_path / "ablation.json")
    assert results["plain"][1]["scores"] == read_json(tmp_path / "plain_seed1/metrics.json")
    assert results["plain"][0]["parameters"] < results["deformable"][0]["parameters"]
    first, second = (load_weights(tmp_path / f"plain_seed{seed}/epoch_2.pth") for seed in range(2))
    assert not any("offset" in key for key in first)
    assert not torch.equal(first["backbone.conv1.weight"], second["backbone.conv1.weight"])


def test_ablate_rejects_config_without_deformable_layer(shapes):
    assert "no deformable layer" in capture_error("ablate", "small/rfcn", "--data", shapes)


def test_ablate_rejects_deformable_checkpoint_before_training(trained_work_dir, tmp_path):
    flags = "--pretrained", trained_work_dir / "epoch_4.pth", "--work-dir", tmp_path / "runs"
    assert "non-deformable model" in capture_error("ablate", "demo", *flags)
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def fake_train(monkeypatch):
    """Replace training, and the construction of the baseline, with mocks."""
    result = SimpleNamespace(split="val", metrics={"coco/bbox_mAP": 0.5}, cost=Cost(1, 1, 1))
    monkeypatch.setattr("mmdeform.apis.ablation.train", train := mock.Mock(return_value=result))
    monkeypatch.setattr("mmdeform.apis.ablation._create_baseline", create_baseline_config)
    return train


def flip_image(path):
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)


def edit_annotations(root, edit):
    edit_json(root / "annotations/instances_val.json", lambda content: edit(content["annotations"]))


def assert_edit_prevents_reuse(config, edit, changed_key, fake_train, **kwargs):
    for _ in range(2):
        mmdeform.ablate(config, seeds=1, **kwargs)
    assert fake_train.call_count == 2
    edit()
    with pytest.raises(UserError, match=f"different settings or data .*{changed_key}"):
        mmdeform.ablate(config, seeds=1, **kwargs)


@pytest.mark.parametrize(
    ("edit", "changed_key"),
    [
        (lambda root: flip_image(root / "train/0003.png"), "train_data"),
        (lambda root: edit_annotations(root, list.pop), "val_data"),
        (lambda root: edit_annotations(root, lambda rows: rows[0].update(iscrowd=1)), "val_data"),
        (lambda root: (root / "weights.pth").write_bytes(b"retrained"), "load_from"),
    ],
)
def test_edited_input_prevents_reuse(edit, changed_key, shapes_copy, tmp_path, fake_train):
    (shapes_copy / "weights.pth").write_bytes(b"initial")
    options = dict(load_from=str(shapes_copy / "weights.pth"))
    kwargs = dict(data=shapes_copy, work_dir=tmp_path / "runs", cfg_options=options)
    assert_edit_prevents_reuse("demo", lambda: edit(shapes_copy), changed_key, fake_train, **kwargs)


def test_edited_mask_prevents_reuse(shapes, tmp_path, fake_train):
    root = tmp_path / "data"
    for split in ("train", "val"):
        (root / "annotations" / split).mkdir(parents=True)
        for path in shutil.copytree(shapes / split, root / "images" / split).iterdir():
            mask = Image.open(path).convert("L").point(lambda value: int(value > 128))
            mask.save(mask_path := root / "annotations" / split / path.name)
    (root / "classes.txt").write_text("background\nobject\n")
    arguments = "small/fcn8s_dcn", lambda: flip_image(mask_path), "val_data", fake_train
    assert_edit_prevents_reuse(*arguments, data=root, work_dir=tmp_path / "runs")


def test_edited_mmdet_dataset_prevents_reuse(shapes_copy, tmp_path, fake_train):
    dataset = dict(type="CocoDataset", data_root=str(shapes_copy), data_prefix=dict(img="val"))
    dataset["ann_file"] = "annotations/instances_val.json"
    config = write_config(tmp_path / "coco.py", f"val_dataloader = dict(dataset={dataset})")
    arguments = config, lambda: edit_annotations(shapes_copy, list.pop), "val_data", fake_train
    assert_edit_prevents_reuse(*arguments, work_dir=tmp_path / "runs")


def test_changed_flag_selects_new_default_directory(tmp_path, monkeypatch, fake_train):
    monkeypatch.chdir(tmp_path)
    names = [mmdeform.ablate("demo", seeds=1, epochs=count).work_dir.name for count in (1, 2, 1)]
    assert names == ["demo_ablation", "demo_ablation_2", "demo_ablation"]
    assert fake_train.call_count == 4


def test_data_edited_during_training_is_rejected(shapes_copy, tmp_path, fake_train):
    fake_train.side_effect = lambda *args, **kwargs: flip_image(shapes_copy / "val/0001.png")
    with pytest.raises(UserError, match="changed during training"):
        mmdeform.ablate("demo", data=shapes_copy, work_dir=tmp_path / "runs")


def test_locked_directory_is_not_modified(tmp_path, fake_train):
    messages = []
    command = "ablate", "demo", "--work-dir", tmp_path
    thread = threading.Thread(target=lambda: messages.append(capture_error(*command)))
    with create_directory_lock(tmp_path):
        thread.start()
        thread.join()
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    assert "another run is using" in messages[0]
