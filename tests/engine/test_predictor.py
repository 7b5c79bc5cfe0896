"""Inputs of `Predictor`, and the intensity range of 16-bit images."""

import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import read_json, resolve_training_config, run_python, run_successfully, run_training
from PIL import Image

import mmdeform
from mmdeform.errors import UserError


@pytest.fixture(scope="module")
def predictor(trained_work_dir):
    return mmdeform.Predictor(trained_work_dir / "epoch_4.pth")


@pytest.mark.parametrize(
    "image",
    [np.zeros((9, 9, 3), np.uint8), np.zeros((9, 9), np.uint8), Image.new("RGB", (9, 9)), "a.png"],
)
def test_stream_rejects_single_image(image, predictor):
    with pytest.raises(UserError, match="requires an iterable of images"):
        predictor.stream(image)


def test_stream_accepts_stacked_rgb_images(predictor):
    results = predictor.stream(np.zeros((2, 40, 60, 3), np.uint8))
    assert [result.ori_shape for result in results] == [(40, 60)] * 2


@pytest.mark.parametrize("shape", [(), (9,), (0, 9, 3), (9, 9, 4)])
def test_array_with_invalid_shape_is_rejected(shape, predictor):
    with pytest.raises(UserError, match="must be uint8 or uint16"):
        predictor(np.zeros(shape, np.uint8))


def test_predictor_registers_components_in_new_process(trained_work_dir):
    result = run_python(
        f"import mmdeform; mmdeform.Predictor({str(trained_work_dir / 'epoch_4.pth')!r})"
    )
    assert result.returncode == 0, result.stderr


def copy_as_16_bit(source, target, convert):
    for path in shutil.copytree(source, target).rglob("*.png"):
        cv2.imwrite(str(path), convert(cv2.imread(str(path)).astype(np.uint16)))
    return target


def test_12_bit_images_match_8_bit_images(predictor, trained_work_dir, shapes, tmp_path):
    datasets = shapes, copy_as_16_bit(shapes, tmp_path / "12_bit", lambda pixels: pixels * 16)
    checkpoint = trained_work_dir / "epoch_4.pth"
    metrics = [mmdeform.evaluate(checkpoint, data=data, work_dir=tmp_path) for data in datasets]
    results = predictor([data / "val/0001.png" for data in datasets])
    assert metrics[0] == metrics[1]
    assert torch.equal(*(result.pred_instances.bboxes for result in results))
    cfg = resolve_training_config(
        "demo", datasets[1], tmp_path, {"train_dataloader.dataset.bit_depth": 12}
    )
    assert cfg.test_dataloader.dataset.intensity_range == (0, 4095)


def test_stored_intensity_range_applies_to_every_input_type(shapes, tmp_path):
    data = copy_as_16_bit(shapes, tmp_path / "thermal", lambda pixels: 7700 + pixels[..., 0] // 2)
    run_training(data, tmp_path / "run", "train_cfg.max_epochs=1")
    checkpoint, path = tmp_path / "run/epoch_1.pth", data / "val/0001.png"
    for config in (None, "demo"):
        predictor = mmdeform.Predictor(checkpoint, config)
        expected, pixels = predictor.read(path), np.asarray(Image.open(path))
        assert np.ptp(expected) > 100 and predictor.trained_on_16_bits
        for image in (Image.open(path), pixels, pixels.astype(">u2")):
            np.testing.assert_array_equal(predictor.read(image), expected)
        np.testing.assert_array_equal(predictor.read(pixels[:4, :4]), expected[:4, :4])
    assert mmdeform.Predictor(checkpoint, bit_depth=14).intensity_range == (0, 16383)
    run_successfully("test", "demo", checkpoint, "--data", data, "--work-dir", tmp_path)
    assert read_json(tmp_path / "predictions.json") == read_json(tmp_path / "run/predictions.json")


def test_image_outside_intensity_range_gives_one_warning(trained_work_dir, caplog):
    predictor = mmdeform.Predictor(trained_work_dir / "epoch_4.pth", bit_depth=10)
    for value in (1000, 3000, 4000):
        predictor.read(np.full((9, 9), value, np.uint16))
    (message,) = [record.message for record in caplog.records if record.name == "mmdeform"]
    assert "median of 3000, outside the intensity range of 0 to 1023" in message
