"""mmdet's tools run mmdeform's configs, and the plugin does not affect other programs."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import mmdet
import pytest
import torch
from helpers import load_weights, read_json, run_python, run_successfully, write_config
from mmdet.models import ResNet
from mmengine.config import Config
from mmengine.runner import Runner
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

import mmdeform

TOOLS = Path(mmdet.__file__).parent / ".mim" / "tools"
OPENMMLAB = "{'mmengine', 'mmcv', 'mmdet'}"


def run_tool(name, *args):
    command = [sys.executable, TOOLS / name, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | dict(MPLBACKEND="agg")
    )
    assert result.returncode == 0, result.stderr


def get_stdout(code):
    result = run_python(code)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture
def config(shapes, tmp_path):
    train, val = (str(shapes / f"annotations/instances_{split}.json") for split in ("train", "val"))
    text = f"""
model = dict(roi_head=dict(bbox_head=dict(num_classes=80)))
train_dataloader = dict(batch_size=4, dataset=dict(ann_file={train!r}))
val_dataloader = test_dataloader = dict(dataset=dict(ann_file={val!r}))
train_cfg = dict(max_epochs=2)
custom_hooks = []"""
    return write_config(tmp_path / "config.py", text)


def test_all_entry_points_give_same_weights_and_metrics(config, shapes, tmp_path):
    run_tool("train.py", config, "--work-dir", tmp_path / "tool")
    cfg = Config.fromfile(config)
    cfg.work_dir = str(tmp_path / "runner")
    runner = Runner.from_cfg(cfg)
    runner.train()
    run_successfully("train", config, "--work-dir", tmp_path / "command")
    result = mmdeform.train(config, work_dir=tmp_path / "function")
    assert runner.test() == result.metrics == mmdeform.evaluate(result.checkpoint)
    for entry_point in ("tool", "runner", "command"):
        assert_close(
            load_weights(tmp_path / entry_point / "epoch_2.pth"),
            load_weights(result.checkpoint),
            rtol=0,
            atol=0,
        )
        assert read_json(tmp_path / entry_point / "metrics.json") == result.metrics
        assert mmdeform.Predictor(tmp_path / entry_point / "epoch_2.pth").classes == [
            "ring",
            "star",
            "cross",
        ]


def test_mmdet_test_and_analysis_tools_accept_saved_config(trained_work_dir, tmp_path):
    config, results = trained_work_dir / "demo.py", tmp_path / "results.pkl"
    flags = "--work-dir", tmp_path, "--out", results, "--show-dir", tmp_path / "shown"
    run_tool("test.py", config, trained_work_dir / "epoch_4.pth", *flags)
    assert read_json(tmp_path / "metrics.json") == read_json(trained_work_dir / "metrics.json")
    assert len(list(tmp_path.glob("shown/*.jpg"))) == 11
    run_tool("analysis_tools/confusion_matrix.py", config, results, tmp_path)
    run_tool("analysis_tools/analyze_results.py", config, results, tmp_path, "--topk", 2)
    assert (tmp_path / "confusion_matrix.png").exists() and len(list(tmp_path.glob("bad/*"))) == 2


def test_tta_merges_predictions_of_image_and_horizontal_flip(trained_work_dir, tmp_path):
    batches = []

    def record_backbone_input(module, args):
        if isinstance(module, ResNet) and args[0].shape[2:] == (128, 128):
            batches.append(args[0])

    with register_module_forward_pre_hook(record_backbone_input):
        metrics = mmdeform.evaluate(trained_work_dir / "epoch_4.pth", tta=True, work_dir=tmp_path)
    images, flipped = torch.cat(batches[::2]), torch.cat(batches[1::2])
    assert len(images) == 11 and not flipped.equal(images)
    assert_close(flipped, images.flip(3), rtol=0, atol=0)
    # If the boxes were not flipped back, half of the detections would be false positives.
    baseline = read_json(trained_work_dir / "metrics.json")
    assert metrics != baseline
    assert metrics["coco/bbox_mAP_50"] > 0.85 * baseline["coco/bbox_mAP_50"] > 0


def test_run_parses_each_annotation_file_and_checkpoint_once(shapes_copy, tmp_path, monkeypatch):
    (shapes_copy / "annotations/instances_val.json").unlink()
    parse_counts = Counter()

    def count_results(parse, key):
        def parse_and_count(*args, **kwargs):
            content = parse(*args, **kwargs)
            parse_counts[key] += isinstance(content, dict) and key in content
            return content

        return parse_and_count

    monkeypatch.setattr(json, "loads", count_results(json.loads, "annotations"))
    monkeypatch.setattr(torch, "load", count_results(torch.load, "state_dict"))
    kwargs = dict(data=shapes_copy, work_dir=tmp_path, cfg_options=dict(custom_hooks=[]))
    mmdeform.train("demo", epochs=1, **kwargs)
    mmdeform.train("demo", epochs=2, resume=True, **kwargs)
    mmdeform.evaluate(tmp_path / "epoch_2.pth")
    assert parse_counts == dict(annotations=3, state_dict=2)


def test_help_and_operators_import_no_openmmlab_package():
    code = f"""
import contextlib, io, sys
assert "mmdeform" not in sys.modules
from mmdeform.cli import main
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
    main(["train", "--help"])
print({{"torch", "numpy"}} & set(sys.modules))
from mmdeform.ops import deform_conv2d
print({OPENMMLAB} & set(sys.modules))"""
    assert get_stdout(code).split() == ["set()", "set()"]


def test_user_class_with_mmdeform_name_stays_registered():
    code = """
import mmdet.models
from mmdet.registry import MODELS
MODELS.register_module(module=type("FCN", (), {}))
print(MODELS.get("FCN").__module__)"""
    assert get_stdout(code) == "__main__"
