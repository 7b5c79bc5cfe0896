"""A resumed run keeps its stored settings, unless a flag or an option overrides them."""

import shutil

import pytest
import torch
from helpers import (
    capture_error,
    read_json,
    read_logged_scalars,
    run_command,
    run_successfully,
    run_training,
    write_config,
)
from mmengine.config import Config
from mmengine.runner import Runner

from mmdeform.checkpoints import Checkpoint
from mmdeform.config import read_config
from mmdeform.config.traversal import flatten_config
from mmdeform.resolution.stored_settings import TRAINING_KEYS

LOG_EVERY_STEP = "default_hooks.logger.interval=1"
FLAGS = "--lr", 1e-5, "--size", 96
OPTIONS = (
    LOG_EVERY_STEP,
    "default_hooks.report=None",
    "model.test_cfg.rpn.max_per_img=5",
    "model.rpn_head.feat_channels=16",
    "randomness.seed=7",
)


@pytest.fixture(scope="module")
def complete_run(shapes, tmp_path_factory):
    """Return the work directory of a 2-epoch run in which flags and options changed the config."""
    work_dir = tmp_path_factory.mktemp("complete")
    run_training(shapes, work_dir, *OPTIONS, flags=FLAGS)
    return work_dir


@pytest.fixture
def interrupted_run(complete_run, tmp_path):
    """Return a copy of `complete_run` that ends after epoch 1 and has no logs."""
    ignored = shutil.ignore_patterns("epoch_2.pth", "best_*", "20*")
    return shutil.copytree(complete_run, tmp_path / "work_dirs/demo", ignore=ignored)


def read_training_settings(work_dir):
    config = Checkpoint.from_file(str(work_dir / "epoch_2.pth")).config
    return flatten_config({key: config.get(key) for key in TRAINING_KEYS})


def test_resume_without_flags_uses_stored_settings(
    complete_run, interrupted_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    output = run_successfully("train", "demo", "--resume").out
    assert "resumed epoch: 1, iter: 2" in output and "optim_wrapper.optimizer.lr=1e-05" in output
    assert read_logged_scalars(interrupted_run, "lr") == pytest.approx(
        read_logged_scalars(complete_run, "lr")[2:]
    )
    assert read_training_settings(interrupted_run) == read_training_settings(complete_run)


def test_resume_with_repeated_flags_changes_no_setting(complete_run, interrupted_run, shapes):
    output = run_training(shapes, interrupted_run, *OPTIONS, flags=[*FLAGS, "--resume"]).out
    assert "stored settings" not in output and "ignores" not in output
    assert read_training_settings(interrupted_run) == read_training_settings(complete_run)


def test_runner_from_cfg_resumes_with_stored_settings(complete_run, interrupted_run):
    options = {"resume": True, "work_dir": interrupted_run, "custom_hooks": []}
    Runner.from_cfg(read_config("demo", options)).train()
    assert read_training_settings(interrupted_run) == read_training_settings(complete_run)


@pytest.mark.parametrize(
    "option",
    ["train_dataloader.batch_size=2", "train_cfg.max_epochs=3", "optim_wrapper.optimizer.lr=1e-4"],
)
def test_overriding_option_gives_schedule_of_uninterrupted_run(
    option, interrupted_run, shapes, tmp_path
):
    options = LOG_EVERY_STEP, "optim_wrapper.optimizer.lr=1e-5", "train_cfg.val_interval=3", option
    run_training(shapes, tmp_path / "expected", *options, flags=["--size", 64])
    run_successfully(
        "train", "demo", "--work-dir", interrupted_run, "--resume", "--cfg-options", option
    )
    lrs, expected = (
        read_logged_scalars(interrupted_run, "lr"),
        read_logged_scalars(tmp_path / "expected", "lr"),
    )
    first_epoch_length = 4 if "batch_size" in option else 2
    assert lrs == pytest.approx(expected[first_epoch_length:])
    optimizer = torch.load(interrupted_run / "epoch_2.pth", weights_only=True)["optimizer"]
    assert optimizer["state"][0]["step"] == 2 + first_epoch_length  # Adam's state was kept.


def test_resume_keeps_repeats_and_does_not_reapply_indexed_option(shapes, tmp_path):
    text = "fit_to_data = dict(repeats=True)\ntrain_cfg = dict(max_epochs=9)\ncustom_hooks = []"
    config = write_config(tmp_path / "user.py", text)
    option = "train_dataloader.dataset.pipeline.2.scale=(64,64)"
    command = "train", config, "--data", shapes, "--work-dir", tmp_path / "run", "--size", 64

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.runner.ValLoop.run", raise_interrupt)
        assert run_command(*command, "--cfg-options", option).status == 130
    options = "--cfg-options", option, "fit_to_data.repeats=None"
    output = run_successfully(*command, "--resume", "--epochs", 2, *options).out
    assert "A resumed run ignores fit_to_data.repeats" in output
    dataset = Config.fromfile(tmp_path / "run/user.py").train_dataloader.dataset
    assert (dataset.times, dataset.dataset.pipeline[2].scale) == (4, (32, 32))


def test_resume_rejects_unregistered_stored_hook(interrupted_run):
    content = torch.load(interrupted_run / "epoch_1.pth", weights_only=True)
    content["meta"]["mmdeform"]["config"]["custom_hooks"] = [dict(type="collections.Counter")]
    torch.save(content, interrupted_run / "epoch_1.pth")
    message = capture_error("train", "demo", "--work-dir", interrupted_run, "--resume")
    assert "type='collections.Counter'" in message


def test_resume_rejects_length_below_checkpoint_epoch(complete_run, tmp_path):
    flags = "--resume", complete_run / "epoch_2.pth", "--epochs", 1, "--work-dir", tmp_path
    assert "exceeds the requested length" in capture_error("train", "demo", *flags)


def test_resuming_complete_run_restores_metrics(complete_run, tmp_path):
    work_dir = shutil.copytree(complete_run, tmp_path / "copy")
    (work_dir / "metrics.json").unlink()
    run_successfully("train", "demo", "--work-dir", work_dir, "--resume")
    assert read_json(work_dir / "metrics.json") == read_json(complete_run / "metrics.json")


def test_resume_without_checkpoint_starts_from_load_from(trained_work_dir, shapes, tmp_path):
    option = f"load_from={trained_work_dir / 'epoch_4.pth'}"
    assert (
        f"Loading {trained_work_dir}"
        in run_training(shapes, tmp_path, option, flags=["--resume"]).out
    )
    run_successfully("train", "demo", "--work-dir", tmp_path, "--resume", "--epochs", 3)
    saved = read_config(tmp_path / "demo.py")
    assert not saved.resume and saved.load_from == str(trained_work_dir / "epoch_4.pth")
