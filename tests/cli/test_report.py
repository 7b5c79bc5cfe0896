import contextlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    HTML_INJECTION,
    edit_json,
    evaluate_in_chromium,
    read_json,
    run_successfully,
    run_training,
)
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import precision_recall_curve

pytestmark = pytest.mark.with_reports
PROBE = """({
  title: document.title, text: document.body.innerText,
  broken: [...document.images].filter(image => !image.naturalWidth).length,
  images: document.images.length,
})"""


def read_report_data(report, name):
    text = report.read_text("utf-8")
    return json.loads(re.search(f'<script id="{name}"[^>]*>(.*?)</script>', text)[1])


def test_report_data_matches_metrics_json_and_scikit_learn(trained_work_dir):
    report, metrics = trained_work_dir / "report.html", read_json(trained_work_dir / "metrics.json")
    assert read_report_data(report, "metrics") == metrics
    assert f"<td>{metrics['coco/bbox_mAP']:.3f}</td>" in report.read_text("utf-8")
    errors = read_report_data(report, "box-errors")
    curves = list(errors["precision_at_101_recalls"].values())
    assert np.mean(curves) == pytest.approx(metrics["coco/bbox_mAP_50"])
    ground_truth = COCO(trained_work_dir / "data/annotations/instances_val.json")
    ground_truth.dataset.setdefault("info", {})
    evaluation = COCOeval(
        ground_truth, ground_truth.loadRes(str(trained_work_dir / "predictions.json")), "bbox"
    )
    evaluation.evaluate()
    entries = [entry for entry in evaluation.evalImgs if entry and entry["aRng"] == [0, 1e10]]
    is_true_positive = np.concatenate([entry["dtMatches"][0] > 0 for entry in entries])
    scores = np.concatenate([entry["dtScores"] for entry in entries])
    precision, recall, thresholds = precision_recall_curve(is_true_positive, scores)
    # scikit-learn's recall does not count undetected objects.
    recall = recall * is_true_positive.sum() / len(ground_truth.anns)
    f1 = 2 * precision * recall / (precision + recall + 1e-12)
    best = f1.argmax()
    expected = metrics["score_threshold"], f1[best], precision[best], recall[best]
    assert tuple(errors["best_f1"].values()) == pytest.approx(expected)
    margin = (thresholds[best] - thresholds[best - 1]) / 5
    assert thresholds[best - 1] + margin < metrics["score_threshold"] < thresholds[best] - margin
    counts = np.array(errors["confusion"]["counts"])
    assert counts.trace() == is_true_positive[scores >= thresholds[best]].sum()
    assert counts[:-1].sum() == len(ground_truth.anns)
    assert counts[:, :-1].sum() == (scores >= thresholds[best]).sum()


def test_report_can_be_disabled(shapes, tmp_path):
    run_training(shapes, tmp_path, "default_hooks.report=None", "train_cfg.max_epochs=1")
    assert (tmp_path / "metrics.json").exists() and not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("batch_size", "steps_per_epoch"), [(4, 2), (8, 1)])
def test_resumed_run_has_complete_curves(
    batch_size, steps_per_epoch, shapes, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:  # Only the second run needs a report.
        patch.setattr("mmdeform.engine.hooks.ReportHook.after_train", lambda *args: None)
        run_training(shapes, tmp_path)
    options = "train_cfg.max_epochs=3", f"train_dataloader.batch_size={batch_size}"
    run_training(shapes, tmp_path, *options, flags=["--resume"])
    curves = read_report_data(tmp_path / "report.html", "curves")
    for points in (curves["losses"]["loss"], curves["conv_offsets"]["backbone.layer4.1.conv2"]):
        assert [step for step, _ in points] == [
            *(step * steps_per_epoch / 2 for step in range(1, 5)),
            *range(2 * steps_per_epoch + 1, 3 * steps_per_epoch + 1),
        ]
    steps, values = zip(*curves["scores"]["AP"])
    assert steps == tuple(epoch * steps_per_epoch for epoch in (1, 2, 3))
    assert values[1] == read_json(min(tmp_path.glob("*/metrics.json")))["coco/bbox_mAP"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_markup_in_names_stays_text_in_browser(shapes_copy, tmp_path):
    names = [f"</script></section>{HTML_INJECTION}", "_$\\frac$ \x01]]>", "猫\ud800"]

    def rename_entries(content):
        for category, name in zip(content["categories"], names):
            category["name"] = name
        for image in content["images"]:
            old_name, image["file_name"] = (
                image["file_name"],
                f"<!--$_${HTML_INJECTION}{image['file_name']}",
            )
            (shapes_copy / split / old_name).rename(shapes_copy / split / image["file_name"])

    for split in ("train", "val"):
        edit_json(shapes_copy / f"annotations/instances_{split}.json", rename_entries)
    options = "model.backbone.init_cfg=None", "model.backbone.base_channels=8"
    options += "model.neck.in_channels=[16,32,64]", "train_cfg.max_epochs=1"
    result = run_training(
        shapes_copy, tmp_path, *options, config="small/rfcn_dcn_fcn", flags=["--size", 96]
    )
    assert "failed" not in result.out
    report = tmp_path / "report.html"
    page = evaluate_in_chromium(report, PROBE)
    assert page["title"] == "Training of small/rfcn_dcn_fcn" and names[0] in page["text"]
    assert page["images"] >= 7 and not page["broken"]
    pixels = np.array(read_report_data(report, "pixel-errors")["counts"])
    assert (
        pixels.trace() / pixels.sum() == read_json(tmp_path / "metrics.json")["seg/pixel_accuracy"]
    )


def test_inspect_replaces_only_fields_section_of_test_report(trained_work_dir, tmp_path):
    run_successfully("test", trained_work_dir / "epoch_4.pth", "--work-dir", tmp_path)
    report = tmp_path / "report.html"
    run_successfully(
        "inspect",
        trained_work_dir / "epoch_4.pth",
        trained_work_dir / "data/val/0007.png",
        "--out",
        report,
    )
    assert read_report_data(report, "metrics") == read_json(trained_work_dir / "metrics.json")
    assert [image["name"] for image in read_report_data(report, "data")] == ["0007.png"]
    assert report.read_text("utf-8").count('id="fields"') == 1


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_terminal_shows_progress_bar_and_one_table(shapes, tmp_path):
    reader, terminal = os.openpty()
    pytest.importorskip("fcntl").ioctl(
        terminal, pytest.importorskip("termios").TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0)
    )
    command = [sys.executable, "-m", "mmdeform", "train", "demo", "--data", shapes, "--epochs", "2"]
    process = subprocess.Popen([*command, "--work-dir", tmp_path], stdout=terminal, stderr=terminal)
    os.close(terminal)
    output = b""
    with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            output += chunk
    assert process.wait() == 0
    text = output.decode()
    assert re.search(r"Training +50%.*left, epoch 1, loss \d", text)
    assert text.count("| star ") == 1 and re.search(r"\| - +\|", text)
    for fragment in ("Epoch(", "Offsets:", "receptive fields in pixels", "-1.000", "Warning"):
        assert fragment not in text
    assert "receptive fields in pixels" in next(tmp_path.glob("*/*.log")).read_text()
