"""Work directories that earlier releases wrote still predict, test and resume."""

import io
import os
import subprocess
import tarfile

import pytest
import torch
from helpers import read_json, read_logged_scalars, run_python, run_successfully
from operator_helpers import ROOT

import mmdeform
from mmdeform.datasets.synthetic import write_shapes

OPTIONS = [
    "model.backbone.init_cfg=None",
    "custom_hooks=[]",
    "train_dataloader.batch_size=4",
    "default_hooks.logger.interval=1",
]
SINGLE_PASS = "model.test_cfg.rcnn.refine_proposals=False"  # As in the earlier releases.
SMALL_IMAGE_OPTIONS = [
    f"{loader}_dataloader.dataset.pipeline.{index}.scale=(96,96)"
    for loader, index in (("train", 2), ("val", 1), ("test", 1))
]
TRAINING_SCRIPT = """
import importlib.util, pkgutil
# Python 3.14 removed this function, which mmengine calls and format 1 does not patch.
pkgutil.find_loader = lambda name: getattr(importlib.util.find_spec(name), "loader", None)
import mmdeform.cli, mmdeform.ops
assert "release" in mmdeform.__file__
with mmdeform.ops.use_backend("portable"):  # Avoids compiling the release's Numba kernels.
    for arguments in {commands!r}:
        assert mmdeform.cli.main(arguments) == 0
"""


def train_with_release(commit, directory, arguments_by_run):
    """Run `mmdeform train` of `commit` in `directory`, on a dataset with a validation holdout."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("requires the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as release:
        release.extractall(directory / "release", filter="data")
    write_shapes(directory / "data", dict(train=10))
    commands = [
        ["train", config, "--data", "data", "--work-dir", name, *flags]
        for name, (config, *flags) in arguments_by_run.items()
    ]
    # The installed import hook calls into the current package, not the release.
    environment = os.environ | dict(PYTHONPATH="release", MMDEFORM_NO_IMPORT_HOOK="1")
    result = run_python(TRAINING_SCRIPT.format(commands=commands), cwd=directory, env=environment)
    assert result.returncode == 0, result.stderr


def assert_predictions_match(work_dir, checkpoint, *commands):
    expected = read_json(work_dir / "predictions.json")
    expected_scores = pytest.approx([entry["score"] for entry in expected], abs=1e-4)
    for arguments in commands:
        run_successfully("test", *arguments)
        actual = read_json(work_dir / "test/predictions.json")
        assert [entry["score"] for entry in actual] == expected_scores
    image_path = work_dir.parent / f"data/train/{expected[0]['image_id']:04d}.png"
    scores = mmdeform.Predictor(checkpoint)(image_path).pred_instances.scores
    assert scores[0].item() == pytest.approx(expected[0]["score"], abs=1e-4)


def test_format_1_work_dir_predicts_tests_and_resumes(tmp_path):
    configs = dict(demo="demo", rfcn="small/rfcn_dcn", faster_rcnn="small/faster_rcnn_dcn")
    options = "--cfg-options", *OPTIONS, *SMALL_IMAGE_OPTIONS
    arguments = {
        name: [config, *options, "train_cfg.max_epochs=1"] for name, config in configs.items()
    }
    train_with_release("fd90891", tmp_path, arguments)
    for name, config in configs.items():
        work_dir = tmp_path / name
        checkpoint, original = work_dir / "epoch_1.pth", read_json(work_dir / "predictions.json")
        flags = "--data", tmp_path / "data", "--work-dir", work_dir, *options, SINGLE_PASS
        assert_predictions_match(work_dir, checkpoint, [checkpoint], [config, checkpoint, *flags])
        assert (
            "resumed epoch: 1"
            in run_successfully("train", config, "--resume", "--epochs", 2, *flags).out
        )
        resumed = read_json(work_dir / "predictions.json")
        assert resumed != original
        assert {entry["image_id"] for entry in resumed} == {entry["image_id"] for entry in original}
        checkpoint = work_dir / "epoch_2.pth"
        assert_predictions_match(work_dir, checkpoint, [config, checkpoint, *flags])


def test_format_2_work_dir_predicts_tests_and_resumes_without_flags(tmp_path):
    flags = "--epochs", "2", "--size", "96", "--lr", "1e-5", "--cfg-options", *OPTIONS
    train_with_release("d50605e", tmp_path, dict(run=["small/rfcn_dcn", *flags]))
    work_dir, checkpoint = tmp_path / "run", tmp_path / "run/epoch_2.pth"
    assert torch.load(checkpoint, weights_only=True)["meta"]["mmdeform"]["format_version"] == 2
    with_config = "small/rfcn_dcn", checkpoint, "--data", tmp_path / "data", "--work-dir", work_dir
    with_config += "--cfg-options", SINGLE_PASS
    assert_predictions_match(work_dir, checkpoint, [checkpoint], with_config)
    expected_lrs = read_logged_scalars(work_dir, "base_lr")
    checkpoint.unlink()
    result = run_successfully("train", "small/rfcn_dcn", "--resume", "--work-dir", work_dir)
    assert "resumed epoch: 1" in result.out and not list(work_dir.glob("*_2.json"))
    resumed_lrs = read_logged_scalars(work_dir, "base_lr")[len(expected_lrs) :]
    assert resumed_lrs == pytest.approx(expected_lrs[len(expected_lrs) // 2 :])
    assert mmdeform.Predictor(checkpoint)(tmp_path / "data/train/0001.png").img_shape == (96, 96)
