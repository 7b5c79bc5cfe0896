"""Checkpoints survive crashes, describe their run, and contain no absolute path."""

import errno
import json
import os
import shutil
import signal
import zipfile

import pytest
import torch
from helpers import (
    FAST_OPTIONS,
    capture_error,
    edit_json,
    load_weights,
    read_json,
    run_command,
    run_python,
    run_successfully,
    run_training,
)
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.fileio.backends import LocalBackend

from mmdeform.checkpoints.local_paths import redact_paths, restore_paths

KILL_DURING_SAVE_SCRIPT = """
import os, signal
from mmdeform.cli import main
from mmengine.fileio.backends import LocalBackend
put = LocalBackend.put
def put_half_and_kill(self, content, path):
    if "epoch_2" in path:
        put(self, content[: len(content) // 2], path)
        os.kill(os.getpid(), signal.SIGKILL)
    put(self, content, path)
LocalBackend.put = put_half_and_kill
main({!r})
"""
KEEP_ONE_CHECKPOINT = "default_hooks.checkpoint.max_keep_ckpts=1"


def assert_resumes_from_epoch_1(work_dir):
    assert not (work_dir / "epoch_2.pth").exists()
    assert (
        "resumed epoch: 1"
        in run_successfully("train", "demo", "--work-dir", work_dir, "--resume").out
    )
    names = [path.name for path in work_dir.glob("*epoch_*") if "best" not in path.name]
    assert names == ["epoch_2.pth"]


@pytest.mark.skipif(os.name != "posix", reason="requires SIGKILL")
def test_sigkill_during_save_keeps_previous_checkpoint(shapes, tmp_path):
    flags = "--data", str(shapes), "--work-dir", str(tmp_path)
    arguments = ["train", "demo", *flags, "--cfg-options", *FAST_OPTIONS, KEEP_ONE_CHECKPOINT]
    assert run_python(KILL_DURING_SAVE_SCRIPT.format(arguments)).returncode == -signal.SIGKILL
    (tmp_path / "last_checkpoint").write_text("")
    assert_resumes_from_epoch_1(tmp_path)


@pytest.mark.parametrize(
    ("exception", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
        (KeyboardInterrupt(), 130, "--resume"),
    ],
)
def test_exception_during_save_keeps_previous_checkpoint(
    exception, status, message, shapes, tmp_path, monkeypatch
):
    put = LocalBackend.put

    def put_part_and_raise(self, content, path):
        put(self, content[: 100 if "epoch_2" in path else None], path)
        if "epoch_2" in path:
            raise exception

    with monkeypatch.context() as patch:
        patch.setattr(LocalBackend, "put", put_part_and_raise)
        result = run_training(shapes, tmp_path, KEEP_ONE_CHECKPOINT, via=run_command)
    assert result.status == status and message in result.err
    assert_resumes_from_epoch_1(tmp_path)


def test_nan_loss_stops_training_before_next_checkpoint(shapes, tmp_path, monkeypatch):
    head_class, factors = MODELS.get("RFCNRoIHead"), iter([1, 1, torch.nan])
    bbox_loss = head_class.bbox_loss

    def compute_diverging_loss(self, features, *args):
        return bbox_loss(self, [features[0] * next(factors)], *args)

    monkeypatch.setattr(head_class, "bbox_loss", compute_diverging_loss)
    assert "the loss is nan at iteration 3" in run_training(shapes, tmp_path, via=capture_error)
    assert all(value.isfinite().all() for value in load_weights(tmp_path / "epoch_1.pth").values())
    assert not (tmp_path / "epoch_2.pth").exists() and not (tmp_path / "metrics.json").exists()


def test_record_is_json_and_newer_format_is_rejected(trained_work_dir, tmp_path):
    checkpoint = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    record = json.loads(json.dumps(checkpoint["meta"]["mmdeform"]))
    assert record["format_version"] == 3 and record["classes"] == ["ring", "star", "cross"]
    assert record["config"]["model"]["roi_head"]["bbox_head"]["num_classes"] == 3
    checkpoint["meta"]["mmdeform"]["format_version"] = 4
    torch.save(checkpoint, tmp_path / "newer.pth")
    assert "upgrade mmdeform" in capture_error("inspect", tmp_path / "newer.pth")


def test_checkpoints_contain_no_absolute_path(trained_work_dir, tmp_path_factory):
    for path in trained_work_dir.glob("*.pth"):
        with zipfile.ZipFile(path) as archive:
            pickled = archive.read("archive/data.pkl")
        assert os.fsencode(tmp_path_factory.getbasetemp().name) not in pickled


def test_paths_are_relative_only_below_project_directory(tmp_path, monkeypatch):
    record = dict(classes=["/m/01g317"], config=dict(ann_file=str(tmp_path / "data/a.json")))
    monkeypatch.chdir(tmp_path)
    assert redact_paths(record)[0] == dict(record, config=dict(ann_file="<cwd>/data/a.json"))
    monkeypatch.chdir(tmp_path.anchor)
    assert tmp_path.name not in str(redact_paths(record)[0])


def test_moved_project_keeps_dataset_and_class_names(shapes, tmp_path, monkeypatch):
    names = ["{{$HOME:x}}", "/m/01g317", "a\ud800\"'"]

    def rename_classes(content):
        for category, name in zip(content["categories"], names):
            category["name"] = name

    for path in shutil.copytree(shapes, tmp_path / "old/data").glob("annotations/*.json"):
        edit_json(path, rename_classes)
    monkeypatch.chdir(tmp_path / "old")
    assert "Logging error" not in run_training("data", "run", "train_cfg.max_epochs=1").err
    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new"))
    run_successfully("test", "run/epoch_1.pth")
    assert read_json("run/test/metrics.json") == read_json("run/metrics.json")
    meta = torch.load("run/epoch_1.pth", weights_only=True)["meta"]
    classes = meta["mmdeform"]["classes"]
    assert classes[:2] == names[:2]
    for cfg in (Config.fromfile("run/demo.py"), Config.fromstring(meta["cfg"], ".py")):
        assert list(cfg.train_dataloader.dataset.metainfo.classes) == classes


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        (None, "stores no config"),
        ([1], "stores no config"),
        (dict(mmdeform=None, dataset_meta=3), "stores no config"),
        (dict(mmdeform=dict(format_version=3)), 'invalid meta["mmdeform"]'),
        (dict(mmdeform="text"), 'invalid meta["mmdeform"]'),
    ],
)
def test_invalid_meta_is_rejected_without_traceback(meta, message, tmp_path):
    torch.save(dict(meta=meta, state_dict=None), tmp_path / "other.pth")
    assert message in capture_error("test", tmp_path / "other.pth")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.rpn_head.feat_channels=8", "differ in shape"),
        ("model.roi_head.bbox_head.deformable=False", "are not in the model"),
        ("model.backbone.depth=34", "are missing from the checkpoint"),
    ],
)
def test_mismatched_weights_are_rejected(option, message, trained_work_dir, tmp_path):
    flags = "--work-dir", tmp_path, "--cfg-options", option
    assert message in capture_error("test", trained_work_dir / "epoch_4.pth", *flags)


def test_truncated_checkpoint_is_rejected(trained_work_dir, tmp_path):
    (tmp_path / "cut.pth").write_bytes((trained_work_dir / "epoch_4.pth").read_bytes()[:5000])
    assert "cut.pth: the file is truncated" in capture_error("test", "demo", tmp_path / "cut.pth")


def test_corrupt_path_map_is_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".mmdeform-paths").write_text('{"<cwd>/data": ')
    record = restore_paths(dict(classes=[], data_root="<cwd>/data"), tmp_path)
    assert record["data_root"] == str(tmp_path / "data")
