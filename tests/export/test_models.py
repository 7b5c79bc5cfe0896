"""Each type of model gives torch's predictions in ONNX Runtime and in OpenVINO."""

import os

import numpy as np
import pytest
from export_helpers import (
    MAX_SIZE,
    MODELS,
    export_checkpoint,
    get_fields,
    load_runtimes,
    match_outputs,
    split_batch,
    write_model,
)
from helpers import capture_error
from operator_helpers import get_reference_path
from PIL import Image

from mmdeform import Predictor

pytestmark = pytest.mark.filterwarnings("ignore")
SOFT_NMS = dict(type="soft_nms", iou_threshold=0.5)


def read_images(paths, sizes):
    """Return the images at `paths` as arrays, each with the next (height, width) of `sizes`."""
    images = (Image.open(path).convert("RGB") for path in paths)
    return [np.asarray(image.resize(size[::-1])) for image, size in zip(images, sizes)]


def export_model(name, directory, images, flags=(), **options):
    """Return the `Predictor`, the ONNX model and the runtimes of `MODELS[name]`."""
    checkpoint, config = write_model(name, directory, images, **options)
    model, _ = export_checkpoint(
        checkpoint, directory, "--config", config, "--size", MAX_SIZE, *flags
    )
    return Predictor(checkpoint, config, "cpu", size=MAX_SIZE), model, load_runtimes(model)


def match_all_outputs(expected, actual, is_resized=False):
    pairs = zip(expected, actual, strict=True)
    return np.concatenate([match_outputs(*pair, is_resized) for pair in pairs])


def get_shape(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", ["retinanet", "mask_rcnn", "fcn"])
def test_dynamic_model_matches_torch_in_both_runtimes(name, shapes, tmp_path):
    sizes = (MAX_SIZE, MAX_SIZE), (MAX_SIZE, 37), (101, MAX_SIZE), (240, 320), (201, 77)
    images = read_images(sorted(shapes.glob("val/*.png")), sizes)
    predictor, _, runtimes = export_model(name, tmp_path, images)
    expected = list(map(get_fields, predictor(images)))
    assert all(len(np.unique(fields[-1])) > 1 for fields in expected)
    for run_model in runtimes.values():
        actual = list(map(run_model, images))
        assert match_all_outputs(expected[:3], actual[:3]).mean() > 0.99
        assert match_all_outputs(expected[3:], actual[3:], is_resized=True).mean() > 0.8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mask_rcnn", {"model.test_cfg.rcnn.nms": SOFT_NMS, "model.test_cfg.rcnn.score_thr": 0.6}),
        ("fcos", {}),
        ("rtmdet", {}),
    ],
)
def test_static_batch_matches_torch_in_both_runtimes(name, options, shapes, tmp_path):
    size = 101, MAX_SIZE
    images = read_images(sorted(shapes.glob("val/*.png")), [size] * 3)
    flags = "--input-size", *size, "--batch-size", 3
    predictor, model, runtimes = export_model(name, tmp_path, images, flags, **options)
    expected = list(map(get_fields, predictor(images)))
    assert get_shape(model.graph.input[0]) == [3, *size, 3]
    for run_model in runtimes.values():
        outputs = run_model(images)
        assert [list(output.shape) for output in outputs] == list(
            map(get_shape, model.graph.output)
        )
        matches = match_all_outputs(expected, split_batch(outputs))
        assert matches.size > 10 and matches.mean() > 0.97


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("retinanet", "model.test_cfg.nms_pre=-1", "model.test_cfg.nms_pre >= 1"),
        ("retinanet", "model.test_cfg.nms.offset=1", "model.test_cfg.nms.offset=1"),
        ("retinanet", "model.bbox_head.bbox_coder.clip_border=False", "clip_border=False"),
        ("retinanet", "model.bbox_head.bbox_coder.type=LegacyDeltaXYWHBBoxCoder", "'LegacyDelta"),
        ("atss", "model.bbox_head.type=PAAHead", "model.bbox_head.type='PAAHead'"),
        ("mask_rcnn", "model.test_cfg.rcnn.mask_thr_binary=-1", "mask_thr_binary > 0"),
    ],
)
def test_error_names_unsupported_model_option(name, option, message, tmp_path):
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    checkpoint, config = write_model(name, tmp_path, [image])
    assert message in capture_error(
        "export", checkpoint, "--config", config, "--cfg-options", option
    )
    assert not list(tmp_path.glob("*.onnx"))


def extract_data_dependent_features(model, inputs):
    return model.backbone(inputs if inputs.sum() > 0 else -inputs)


@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("export.preprocessing._ROUNDING_BIAS", 20.0, "no file was written: ONNX Runtime and"),
        ("models.FCN.extract_feat", extract_data_dependent_features, "torch cannot export"),
    ],
)
def test_failed_export_writes_no_file(target, replacement, message, shapes, tmp_path, monkeypatch):
    images = read_images([shapes / "val/0001.png"], [(64, 64)])
    checkpoint, config = write_model("fcn", tmp_path, images)
    monkeypatch.setattr(f"mmdeform.{target}", replacement)
    flags = "--config", config, "--size", 64, "--input-size", 90, 100
    assert message in capture_error("export", checkpoint, *flags)
    assert not list(tmp_path.glob("*.onnx"))


@pytest.mark.skipif(not os.environ.get("MMDEFORM_ALL_EXPORTS"), reason="set MMDEFORM_ALL_EXPORTS=1")
@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_matches_torch_on_coco_images(name, is_static, tmp_path):
    """Print the match fractions that docs/export.md reports."""
    paths = sorted(get_reference_path("data/coco-tiny/val2017").glob("*.jpg"))[:20]
    originals = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    sizes = [[round(n * MAX_SIZE / max(each.shape)) for n in each.shape[:2]] for each in originals]
    images = read_images(paths, [(120, MAX_SIZE)] * len(paths) if is_static else sizes)
    flags = ("--input-size", 120, MAX_SIZE, "--batch-size", 4) if is_static else ()
    predictor, _, runtimes = export_model(name, tmp_path, images, flags)

    def predict_images(run_model, images):
        if not is_static:
            return list(map(run_model, images))
        return [
            each
            for batch in np.split(np.stack(images), 5)
            for each in split_batch(run_model(batch))
        ]

    for is_resized, inputs in [(False, images), (True, originals)][: 1 if is_static else 2]:
        expected = list(map(get_fields, predictor(inputs)))
        outputs = {key: predict_images(run_model, inputs) for key, run_model in runtimes.items()}
        comparisons = {key: (expected, actual, is_resized) for key, actual in outputs.items()}
        for key, arguments in (comparisons | dict(runtimes=(*outputs.values(), False))).items():
            matches = match_all_outputs(*arguments)
            print(f"\n{name} {key} {is_resized=}: {matches.sum()} of {matches.size}", end="")
            assert matches.mean() > (0.8 if arguments[2] else 0.98)
