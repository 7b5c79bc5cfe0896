"""`--pretrained` and `predict mmdet::CONFIG`. All downloads come from a loopback server."""

import fractions
from pathlib import PurePath

import pytest
import torch
from helpers import (
    build_model,
    capture_error,
    edit_json,
    load_weights,
    read_json,
    run_successfully,
    run_training,
    write_config,
)
from mmdet.datasets import CocoDataset
from mmdet.evaluation.functional import coco_classes
from mmdet.structures import DetDataSample
from mmengine.hooks import EMAHook
from torch.testing import assert_close

from mmdeform.apis.data_options import DataOptions
from mmdeform.checkpoints import Checkpoint
from mmdeform.checkpoints.class_weights import remap_class_weights
from mmdeform.checkpoints.io import read_weights
from mmdeform.checkpoints.loading import load_fine_tuning_weights, load_matching_weights
from mmdeform.checkpoints.lookup import find_pretrained_url
from mmdeform.config import read_config
from mmdeform.config.baseline import create_baseline_config
from mmdeform.config.model_index import read_model_index
from mmdeform.config.overrides import Overrides
from mmdeform.config.task import set_class_count
from mmdeform.engine import SafeRunner
from mmdeform.errors import UserError

RETINANET = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
FASTER_RCNN = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
RTMDET = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
RETINANET_FILE = "retinanet_r18_fpn_1x_coco_20220407_171055-614fd399.pth"
FASTER_RCNN_FILE = "faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth"
DEFORMABLE_BACKBONE = (
    "backbone=dict(type='Deformable', base_type='ResNet', deform=dict(layers='layer4.1', "
    "modulated=True))"
)
MMCV_BACKBONE = "backbone=dict(dcn=dict(type='{}'), stage_with_dcn=(False, False, False, True))"
MMCV_POOLING = (
    "roi_head=dict(bbox_roi_extractor=dict(roi_layer=dict(_delete_=True, type='{}', "
    "output_size=7, output_channels=16, deform_fc_channels=8)))"
)


@pytest.fixture(autouse=True)
def redirect_model_index(server_url, monkeypatch):
    """Point every URL of mmdet's model index at the file with its name in `tmp_path`."""
    for path, url in list(read_model_index().items()):
        monkeypatch.setitem(read_model_index(), path, f"{server_url}/{PurePath(url).name}")


def find_file_name(config):
    return PurePath(find_pretrained_url(read_config(config), Overrides())).name


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (RETINANET, RETINANET_FILE),
        ("faster_rcnn_fpn_dcnv2", FASTER_RCNN_FILE),
        ("mmdet::dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py", "faster_rcnn_r50_fpn_mdpool_1x"),
        ("mmdet::gn+ws/faster-rcnn_r50_fpn_gn-ws-all_1x_coco.py", "faster_rcnn_r50_fpn_gn_ws"),
    ],
)
def test_lookup_finds_listed_checkpoint(config, expected):
    assert find_file_name(config).startswith(expected)


@pytest.mark.parametrize(
    "change",
    [
        DEFORMABLE_BACKBONE,
        MMCV_BACKBONE.format("DCNv2"),
        MMCV_POOLING.format("ModulatedDeformRoIPoolPack"),
        "roi_head=dict(bbox_head=dict(num_classes=3))",
    ],
)
def test_lookup_finds_checkpoint_of_base_config(change, tmp_path):
    config = write_config(tmp_path / "user.py", f"model = dict({change})", FASTER_RCNN)
    assert find_file_name(config) == FASTER_RCNN_FILE


def test_lookup_rejects_unlisted_or_changed_model(tmp_path):
    assert "lists no checkpoint" in capture_error("train", "demo", "--pretrained")
    text = "model = dict(backbone=dict(style='caffe'))"  # No weight changes its shape.
    config = write_config(tmp_path / "user.py", text, FASTER_RCNN)
    with pytest.raises(UserError, match=r"047c8118.pth(.|\n)*model.backbone.style is 'caffe'"):
        find_file_name(config)


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (FASTER_RCNN, DEFORMABLE_BACKBONE),
        (FASTER_RCNN, MMCV_BACKBONE.format("DCN")),
        (FASTER_RCNN, MMCV_BACKBONE.format("DCNv2")),
        (FASTER_RCNN, MMCV_POOLING.format("DeformRoIPoolPack")),
        (FASTER_RCNN, MMCV_POOLING.format("ModulatedDeformRoIPoolPack")),
        (
            FASTER_RCNN,
            "roi_head=dict(bbox_roi_extractor=dict(type='DeformRoIExtractor', modulated=True))",
        ),
        ("mmdeform::demo.py", ""),
    ],
)
@torch.no_grad()
def test_added_deformation_keeps_predictions(base, change, tmp_path):
    options = {"model.test_cfg.rcnn.score_thr": 0, "model.test_cfg.rpn.max_per_img": 10}
    if base == FASTER_RCNN:  # A narrow model is faster.
        options |= {
            "model.backbone.base_channels": 8,
            "model.backbone.zero_init_residual": False,
            "model.neck.in_channels": [32, 64, 128, 256],
            "model.neck.out_channels": 16,
            "model.rpn_head.in_channels": 16,
            "model.roi_head.bbox_roi_extractor.out_channels": 16,
            "model.roi_head.bbox_head.in_channels": 16,
            "model.roi_head.bbox_head.fc_out_channels": 16,
            "model.roi_head.bbox_head.num_classes": 3,
        }
    cfg = read_config(write_config(tmp_path / "user.py", f"model = dict({change})", base), options)
    baseline, model = (build_model(each).eval() for each in (create_baseline_config(cfg), cfg))
    for layer in baseline.modules():  # With torch's initialization, conv5 would have no effect.
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    model.init_weights()
    checkpoint = Checkpoint("baseline.pth", dict(state_dict=baseline.state_dict()))
    load_fine_tuning_weights(model, cfg.model, list("abc"), checkpoint)
    if base != FASTER_RCNN:
        assert not any(load_matching_weights(model, baseline.state_dict()))
    image, metainfo = torch.randn(1, 3, 96, 96), dict(img_shape=(96, 96), scale_factor=(1, 1))
    expected, actual = (
        each.predict(image, [DetDataSample(metainfo=metainfo)])[0].pred_instances
        for each in (baseline, model)
    )
    assert len(expected) and model.state_dict().keys() > baseline.state_dict().keys()
    assert_close(actual.scores, expected.scores, rtol=1e-4, atol=1e-6)
    assert_close(actual.bboxes, expected.bboxes, rtol=0, atol=1e-3)


def save_mmdet_checkpoint(config, path, meta):
    """Save random weights for `config` in the file format of mmdet 2, and return them."""
    state = build_model(config).state_dict()
    torch.save(dict(meta=meta, state_dict=state), path, _use_new_zipfile_serialization=False)
    return state


@pytest.mark.parametrize("meta", [dict(CLASSES=tuple(coco_classes())), {}])
def test_listed_checkpoint_has_classes(meta, tmp_path):
    torch.save(dict(meta=meta, state_dict={}), tmp_path / RETINANET_FILE)
    expected = meta.get("CLASSES", CocoDataset.METAINFO["classes"])
    assert Checkpoint.from_file(str(tmp_path / RETINANET_FILE)).classes == list(expected)


def test_train_pretrained_keeps_rows_of_known_classes(shapes_copy, tmp_path):
    def rename_classes(content):
        for category, name in zip(content["categories"], ("hot dog", "new", "person")):
            category["name"] = name

    for path in shapes_copy.glob("annotations/*.json"):
        edit_json(path, rename_classes)
    meta = dict(CLASSES=tuple(coco_classes()), config="raise SystemExit")
    expected = save_mmdet_checkpoint(RETINANET, tmp_path / RETINANET_FILE, meta)
    config = write_config(tmp_path / "user.py", f"model = dict({DEFORMABLE_BACKBONE})", RETINANET)
    flags = "--pretrained", "--lr", 0, "--size", 64, "--epochs", 1
    options = [f"{loader}_dataloader.num_workers=0" for loader in ("train", "val")]
    options += [f"{loader}_dataloader.persistent_workers=False" for loader in ("train", "val")]
    result = run_training(shapes_copy, tmp_path / "run", *options, flags=flags, config=config)
    assert "2 of 3 classes are in the checkpoint. New classes: new." in result.out
    actual, key = load_weights(tmp_path / "run/epoch_1.pth"), "bbox_head.retina_cls.weight"
    old_labels = [coco_classes().index("hot_dog"), 0]
    assert_close(
        actual[key].unflatten(0, (9, 3))[:, [0, 2]],
        expected[key].unflatten(0, (9, 80))[:, old_labels],
    )
    assert_close(
        actual["backbone.layer4.1.conv2.weight"], expected["backbone.layer4.1.conv2.weight"]
    )


def test_predict_runs_mmdet_config_without_training(shapes, tmp_path):
    save_mmdet_checkpoint(RTMDET, tmp_path / find_file_name(RTMDET), {})
    inputs = shapes / "val/0001.png", "--size", 64, "--score-thr", 0
    run_successfully("predict", RTMDET, *inputs, "--out", tmp_path / "listed")
    flags = "--config", RTMDET, "--out", tmp_path / "file"
    run_successfully("predict", tmp_path / find_file_name(RTMDET), *inputs, *flags)
    saved = read_json(tmp_path / "listed/predictions.json")
    assert saved["annotations"] and saved == read_json(tmp_path / "file/predictions.json")
    assert saved["categories"][9]["name"] == "traffic light"


def test_pretrained_url_must_exist_and_contain_only_weights(server_url, shapes, tmp_path):
    def capture_training_error():
        flags = "--pretrained", f"{server_url}/model.pth"
        return run_training(shapes, tmp_path / "run", flags=flags, via=capture_error)

    assert "cannot download" in capture_training_error()
    torch.save(dict(state_dict={}, meta=dict(lr=fractions.Fraction(1))), tmp_path / "model.pth")
    assert "objects other than tensors" in capture_training_error()


def test_incomplete_download_is_not_cached(server_url, tmp_path):
    path, url = tmp_path / "model.pth", f"{server_url}/model.pth"
    torch.save(dict(epoch=3), path)
    content = path.read_bytes()
    path.write_bytes(content[:100])
    with pytest.raises(UserError, match="truncated"):
        read_weights(url)
    path.write_bytes(content)
    assert read_weights(url) == dict(epoch=3)


def test_class_summary_lists_layers_of_replaced_head():
    cfg = read_config("small/faster_rcnn", {"model.roi_head.bbox_head.num_classes": 2})
    model = build_model(cfg)
    summary = remap_class_weights({}, ["a", "b"], model, cfg.model, ["a", "c"])
    assert "Reinitialized class layers: roi_head.bbox_head.fc_cls, " in summary


def test_ema_hook_gets_converted_weights_of_bare_state_dict(shapes, tmp_path):
    options = {"model.roi_head.bbox_head.num_classes": 5}
    torch.save(build_model("demo", options).state_dict(), tmp_path / "state.pth")
    options = dict(load_from=tmp_path / "state.pth", work_dir=tmp_path)
    cfg = read_config("demo", dict(options, custom_hooks=[dict(type="EMAHook")]))
    DataOptions(shapes).apply(cfg, ["train"])
    runner = SafeRunner.from_cfg(cfg)
    runner.call_hook("before_run")
    runner.model.init_weights()
    runner.load_or_resume()
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, EMAHook))
    assert_close(hook.ema_model.module.state_dict(), runner.model.state_dict())


@pytest.mark.parametrize(
    "config, has_instance_option",
    [
        ("panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py", False),
        ("maskformer/maskformer_r50_ms-16xb1-75e_coco.py", True),
    ],
)
def test_predict_rejects_panoptic_model_before_download(config, has_instance_option):
    message = capture_error("predict", f"mmdet::{config}", "photo.jpg")
    assert "predicts only a panoptic segmentation" in message
    assert ("instance_on=True" in message) == has_instance_option


def test_panoptic_model_keeps_class_count_of_each_head():
    model = read_config("mmdet::panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py").model
    set_class_count(model, 133)
    assert model.roi_head.bbox_head.num_classes == 80


def test_error_for_directory_names_its_newest_checkpoint(tmp_path):
    (tmp_path / "epoch_1.pth").symlink_to(tmp_path / "missing.pth")
    assert capture_error("test", "demo", tmp_path).rstrip().endswith("got a directory")
    for name in "epoch_10.pth", "epoch_9.pth", "best_coco_bbox_mAP_epoch_11.pth", "log.txt":
        (tmp_path / name).touch()
    assert f"newest checkpoint is {tmp_path / 'epoch_10.pth'}" in capture_error(
        "train", "demo", "--pretrained", tmp_path, "--work-dir", tmp_path / "run"
    )
