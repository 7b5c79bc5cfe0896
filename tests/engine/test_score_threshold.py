"""The score threshold is selected on the validation split, stored, and used for prediction."""

from unittest import mock

import torch
from helpers import read_json, run_command, run_successfully, run_training
from mmengine.hooks import CheckpointHook

import mmdeform
from mmdeform.checkpoints import Checkpoint
from mmdeform.datasets.synthetic import write_shapes


def read_stored_threshold(path):
    return Checkpoint.from_file(str(path)).score_threshold


def read_reported_threshold(directory):
    return read_json(directory / "metrics.json").get("score_threshold")


def test_predict_uses_stored_threshold_by_default(trained_work_dir, tmp_path):
    checkpoint, threshold = (
        trained_work_dir / "epoch_4.pth",
        read_reported_threshold(trained_work_dir),
    )
    flags = "--out", tmp_path, "--batch-size", 1
    console = run_successfully("predict", checkpoint, trained_work_dir / "data/val", *flags).out
    assert f"Score threshold: {threshold}\n" in console
    scores = [entry["score"] for entry in read_json(trained_work_dir / "predictions.json")]
    saved = read_json(tmp_path / "predictions.json")["annotations"]
    assert [entry["score"] for entry in saved] == [score for score in scores if score >= threshold]
    predictor, image = mmdeform.Predictor(checkpoint), trained_work_dir / "data/val/0001.png"
    assert predictor.score_threshold == threshold
    result, predictor.score_threshold = predictor(image), 0.001
    assert predictor.draw(image, result) == predictor.draw(image, result, 0.001)
    assert predictor.draw(image, result) != predictor.draw(image, result, 0.3)


def test_checkpoint_without_threshold_uses_default(trained_work_dir, tmp_path):
    content = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    del content["meta"]["mmdeform"]["score_threshold"]
    torch.save(content, tmp_path / "old.pth")
    assert mmdeform.Predictor(tmp_path / "old.pth").score_threshold == 0.3
    arguments = "predict", tmp_path / "old.pth", trained_work_dir / "data/val/0001.png"
    result = run_successfully(*arguments, "--out", tmp_path / "default")
    assert "threshold: 0.3 (the default, because the checkpoint stores none)" in result.out
    result = run_successfully(*arguments, "--out", tmp_path / "explicit", "--score-thr", 0.3)
    assert "threshold: 0.3\n" in result.out


def test_test_split_selects_no_threshold(trained_work_dir, shapes_copy, tmp_path):
    write_shapes(shapes_copy, dict(test=3))
    checkpoint = trained_work_dir / "epoch_4.pth"
    metrics = mmdeform.evaluate(checkpoint, data=shapes_copy, work_dir=tmp_path / "test")
    assert metrics["score_threshold"] == read_reported_threshold(trained_work_dir)
    (shapes_copy / "annotations/instances_val.json").unlink()
    run_training(shapes_copy, tmp_path, f"load_from={checkpoint}", "train_cfg.max_epochs=1")
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["coco/bbox_mAP_50"] > 0 and "score_threshold" not in metrics
    assert read_stored_threshold(tmp_path / "epoch_1.pth") is None


def test_each_checkpoint_stores_threshold_of_its_validation(shapes, tmp_path, monkeypatch):
    thresholds = iter([0.25, 0.75])
    monkeypatch.setattr(
        "mmdeform.engine.hooks.metrics.find_best_threshold", lambda *args: next(thresholds)
    )
    monkeypatch.setitem(CheckpointHook.rule_map, "greater", lambda score, best: best < 0)
    run_training(shapes, tmp_path, "train_cfg.val_interval=1")
    assert {path.name: read_stored_threshold(path) for path in tmp_path.glob("*.pth")} == {
        "epoch_1.pth": 0.25,
        "best_coco_bbox_mAP_epoch_1.pth": 0.25,
        "epoch_2.pth": 0.75,
    }
    assert read_reported_threshold(tmp_path) == 0.75


def test_resume_stores_threshold_after_interrupted_validation(shapes, tmp_path, monkeypatch):
    find_threshold = mock.Mock(side_effect=[KeyboardInterrupt, 0.75])
    monkeypatch.setattr("mmdeform.engine.hooks.metrics.find_best_threshold", find_threshold)
    assert run_training(shapes, tmp_path, "train_cfg.max_epochs=1", via=run_command).status == 130
    assert read_stored_threshold(tmp_path / "epoch_1.pth") is None
    run_successfully("train", "demo", "--work-dir", tmp_path, "--resume")
    assert read_stored_threshold(tmp_path / "epoch_1.pth") == 0.75
    assert "optimizer" in torch.load(tmp_path / "epoch_1.pth", weights_only=True)
