"""A run replaces only its own outputs, and keeps its results when a hook fails."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import (
    FAST_OPTIONS,
    build_model,
    capture_error,
    read_json,
    run_command,
    run_successfully,
    run_training,
    write_config,
)

from mmdeform.analysis import ImageView
from mmdeform.analysis.figures import draw_fields
from mmdeform.engine.work_dir import choose_default_work_dir


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["user.pkl", "user.json", "user.html", "user.onnx"])
def test_out_flag_does_not_overwrite_user_file(name, trained_work_dir, tmp_path):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    (tmp_path / name).write_text("[]")
    checkpoint, image = trained_work_dir / "epoch_4.pth", trained_work_dir / "data/val/0001.png"
    commands = {".html": ["inspect", checkpoint, image], ".onnx": ["export", checkpoint]}
    command = commands.get(Path(name).suffix, ["test", checkpoint, "--work-dir", tmp_path])
    assert "is not an unchanged output" in capture_error(*command, "--out", tmp_path / name)
    assert (tmp_path / name).read_text() == "[]"


def test_training_keeps_user_files_and_testing_keeps_training_files(shapes, tmp_path):
    user_files = dict.fromkeys(["metrics.json", "predictions.json"], b"user")
    user_files["user.py"] = b'_base_ = "mmdeform::demo.py"'
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    run_training(shapes, tmp_path, config=tmp_path / "user.py")
    files = read_files(tmp_path)
    assert files.items() >= user_files.items() and {"user_2.py", "metrics_2.json"} <= files.keys()
    run_successfully(
        "test", "demo", tmp_path / "epoch_2.pth", "--data", shapes, "--work-dir", tmp_path
    )
    assert read_files(tmp_path) == files
    assert read_json(tmp_path / "test/metrics.json") == read_json(tmp_path / "metrics_2.json")


def test_new_run_does_not_overwrite_earlier_run(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "train", "demo", "--data", shapes, "--cfg-options", *FAST_OPTIONS
    run_successfully(*command)
    expected = (tmp_path / "work_dirs/demo/epoch_2.pth").read_bytes()
    assert "checkpoints of an earlier run" in capture_error(
        *command, "--work-dir", "work_dirs/demo"
    )
    assert "would overwrite" in capture_error(*command, "--resume", "work_dirs/demo/epoch_1.pth")
    run_successfully(*command, "train_cfg.max_epochs=1")
    assert "demo_2/epoch_1.pth" in run_successfully(*command, "--resume").out
    assert (tmp_path / "work_dirs/demo/epoch_2.pth").read_bytes() == expected


def test_concurrent_runs_get_different_directories(tmp_path, monkeypatch):
    def start_second_run():
        with choose_default_work_dir(Path("work_dirs/demo")) as directory:
            return directory.name, capture_error("train", "demo", "--work-dir", "work_dirs/demo")

    monkeypatch.chdir(tmp_path)
    with choose_default_work_dir(Path("work_dirs/demo")), ThreadPoolExecutor() as pool:
        name, message = pool.submit(start_second_run).result()
    assert name == "demo_2" and "another run is training" in message


def test_resuming_copied_run_leaves_original_unchanged(trained_work_dir, tmp_path):
    original_files, copy = read_files(trained_work_dir), tmp_path / "copy"
    shutil.copytree(trained_work_dir, copy, ignore=shutil.ignore_patterns("data"))
    checkpoint = torch.load(copy / "epoch_4.pth", weights_only=True)
    checkpoint["message_hub"]["runtime_info"]["best_score"] = -1.0
    torch.save(checkpoint, copy / "epoch_4.pth")
    subset = "--cfg-options", "train_dataloader.dataset.indices=4"
    run_successfully("train", copy / "demo.py", "--resume", "--epochs", 5, *subset)
    run_successfully("test", copy / "demo.py", copy / "epoch_5.pth")
    assert read_files(trained_work_dir) == original_files and (copy / "test/metrics.json").exists()
    assert [path.name for path in copy.glob("best_*")] == ["best_coco_bbox_mAP_epoch_5.pth"]
    run_successfully("train", copy / "demo.py", "--epochs", 1, "--work-dir", tmp_path / "new")
    assert (tmp_path / "new/epoch_1.pth").exists()  # The saved config has resume=False.


def test_resume_selects_interrupted_run_on_same_dataset(shapes, shapes_copy, tmp_path, monkeypatch):
    def run_demo(data, *flags):
        return run_command(
            "train", "demo", "--data", data, "--epochs", 1, *flags, "--cfg-options", *FAST_OPTIONS
        )

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    run_demo(shapes)
    expected = read_files(tmp_path / "work_dirs/demo")
    with monkeypatch.context() as patch:
        patch.setattr("mmdeform.engine.runner.resolve_config", raise_interrupt)
        assert run_demo(shapes).status == 130
    assert "demo_2/metrics.json" in run_demo(shapes, "--resume").out
    assert "demo_3/metrics.json" in run_demo(shapes_copy, "--resume").out
    assert read_files(tmp_path / "work_dirs/demo") == expected


def test_hook_exception_does_not_abort_training(shapes, tmp_path, monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError("injected")

    for name in ("receptive_fields.draw_fields", "visualization.draw_prediction"):
        monkeypatch.setattr(f"mmdeform.engine.hooks.{name}", raise_error)
    monkeypatch.setattr(
        "mmdeform.analysis.layer_adapters.ConvAdapter.compute_sampling", raise_error
    )
    result = run_successfully(
        "train", "demo", "--data", shapes, "--work-dir", tmp_path, "--epochs", 1
    )
    for hook in ("ReceptiveFieldHook", "PictureHook", "OffsetStatsHook"):
        assert f"{hook} failed, and the run continues: RuntimeError: injected" in result.out
    assert (tmp_path / "epoch_1.pth").exists() and (tmp_path / "metrics.json").exists()


def test_failed_image_write_gives_error_status_after_metrics_are_saved(trained_work_dir, tmp_path):
    (tmp_path / "file").touch()
    capture_error(
        "test",
        trained_work_dir / "epoch_4.pth",
        "--work-dir",
        tmp_path,
        "--show-dir",
        tmp_path / "file/a",
    )
    assert read_json(tmp_path / "metrics.json") == read_json(trained_work_dir / "metrics.json")


@pytest.mark.parametrize("base", ["mmdeform::demo.py", "mmdet::vfnet/vfnet_r50_fpn_1x_coco.py"])
def test_draw_fields_supports_activation_checkpointing_and_shared_layers(base, tmp_path):
    config = write_config(tmp_path / "user.py", "model = dict(backbone=dict(with_cp=True))", base)
    view = ImageView(build_model(config), torch.randn(3, 96, 96))
    assert draw_fields(view, torch.tensor([[60.0, 60, 90, 90]])).width > 400
