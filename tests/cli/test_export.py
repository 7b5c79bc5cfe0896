import json
from pathlib import Path

import numpy as np
import pytest
from export_helpers import export_checkpoint, load_runtimes
from helpers import capture_error, read_json
from PIL import Image

from mmdeform import Predictor
from mmdeform.cli.export import get_default_output_path

pytestmark = pytest.mark.filterwarnings("ignore")


def test_exported_rfcn_matches_validation_predictions(trained_work_dir, tmp_path):
    path = trained_work_dir / "epoch_4.pth"
    flags = "--cfg-options", "model.test_cfg.rcnn.score_thr=0.3"
    (model, summary), predictor = export_checkpoint(path, tmp_path, *flags), Predictor(path)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert "agree on" in summary
    threshold = read_json(trained_work_dir / "metrics.json")["score_threshold"]
    assert metadata == dict(classes=predictor.classes, score_threshold=threshold)
    assert [output.name for output in model.graph.output] == ["boxes", "scores", "labels"]
    photo = Image.open(trained_work_dir / "data/val/0001.png")
    entries = read_json(trained_work_dir / "predictions.json")
    expected = [entry for entry in entries if entry["image_id"] == 1 and entry["score"] > 0.3]
    for detect in load_runtimes(model).values():
        boxes, scores, labels = detect(photo)
        assert expected and (labels + 1).tolist() == [entry["category_id"] for entry in expected]
        np.testing.assert_allclose(scores, [entry["score"] for entry in expected], atol=1e-3)
        np.testing.assert_allclose(boxes[:, :2], [e["bbox"][:2] for e in expected], atol=0.05)
        for resized in map(photo.resize, [(301, 257), (90, 100)]):
            # OpenCV resizes in fixed point, so pixel values may differ by 1.
            expected_box = predictor(resized).pred_instances.bboxes[0]
            np.testing.assert_allclose(detect(resized)[0][0], expected_box, atol=1)
        empty_outputs = detect(np.zeros((2, 900, 3), np.uint8))
        assert [output.shape for output in empty_outputs] == [(0, 4), (0,), (0,)]


def test_export_rejects_output_without_onnx_suffix(trained_work_dir):
    path = trained_work_dir / "epoch_4.pth"
    assert "must end in .onnx" in capture_error("export", path, "--out", path)


@pytest.mark.parametrize(
    "option",
    ["rcnn.nms.max_num=5", "rpn.nms.offset=1", "rpn.nms.type=soft_nms", "rcnn.max_per_img=-1"],
)
def test_error_names_unsupported_nms_option(option, trained_work_dir, tmp_path):
    flags = "--out", tmp_path / "model.onnx", "--cfg-options", f"model.test_cfg.{option}"
    message = capture_error("export", trained_work_dir / "epoch_4.pth", *flags)
    assert "ONNX export" in message and option.partition("=")[0] in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size", 2], "--batch-size requires --input-size"),
        (["--input-size", 0, 64], "--input-size must be an integer"),
        (["--input-size", 64, 64, "--batch-size", 0], "--batch-size must be an integer"),
    ],
)
def test_export_rejects_invalid_input_shape(flags, message, trained_work_dir):
    assert message in capture_error("export", trained_work_dir / "epoch_4.pth", *flags)


def test_parity_check_removes_threshold_if_nothing_is_detected(trained_work_dir, tmp_path):
    """Use a static input size that requires resizing, which the parity check must tolerate."""
    options = "model.test_cfg.rcnn.score_thr=1", "model.test_cfg.rcnn.nms.class_agnostic=True"
    flags = "--input-size", 201, 301, "--cfg-options", *options
    model, summary = export_checkpoint(trained_work_dir / "epoch_4.pth", tmp_path, *flags)
    assert "with no score threshold" in summary and " 0 of " not in summary
    for detect in load_runtimes(model).values():
        outputs = detect(np.zeros((201, 301, 3), np.uint8))
        assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        ("run/epoch_1.pth", "run/epoch_1.onnx"),
        ("mmdet::atss/atss_r50_fpn_1x_coco.py", "atss_r50_fpn_1x_coco.onnx"),
        ("hf://owner/model/best.pth", "best.onnx"),
    ],
)
def test_default_output_path_is_local(checkpoint, expected):
    assert get_default_output_path(checkpoint) == Path(expected)
