"""Every option takes effect or is rejected."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import capture_error, resolve_training_config, run_training, write_config
from mmengine.config import Config

from mmdeform.config import read_config
from mmdeform.config.formatting import escape_templates
from mmdeform.config.traversal import flatten_config
from mmdeform.errors import UserError

RTMDET = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.test_cfg.rcnn.score_threshold", "Did you mean score_thr?"),
        ("model.test_cfg.rcnn.threshold", "model.test_cfg.rcnn has no option threshold"),
        ("model.test_cfg.score_thr", "model.test_cfg has no option score_thr"),
        ("model.test_cfg.rcn.score_thr", "Did you mean rcnn?"),
        ("model.test_cfg.rcnn.nms.iou", "nms has no option iou"),
        ("model.train_cfg.rpn.sampler.number", "sampler has no option number"),
        ("model.backbone.frozen_stage", "Did you mean frozen_stages?"),
        ("optim_wrapper.paramwise_cfg.offset_lr_mult", "Did you mean dcn_offset_lr_mult?"),
        ("optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mul", "Did you mean lr_mult?"),
        ("default_hooks.checkpoint.max_keep", "Did you mean max_keep_ckpts?"),
        ("default_hooks.checkpoints.interval", "Did you mean checkpoint?"),
        ("test_dataloader.batchsize", "Did you mean batch_size?"),
        ("train_dataloader.dataset.filter_cfg.filter_empty", "Did you mean filter_empty_gt?"),
        ("train_dataloader.dataset.pipeline.3.probability", "has no option probability"),
        ("auto_scale_lr.enabled", "Did you mean enable?"),
        ("randomness.sed", "Did you mean seed?"),
        ("train_pipeline.2.scale", "--size"),
        ("max_epochs", "Did you mean train_cfg.max_epochs?"),
        ("load-from", "Did you mean load_from?"),
    ],
)
def test_unknown_option_is_rejected(key, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_config("demo", {key: 1})


@pytest.mark.parametrize(
    "options",
    [
        {"model.test_cfg.rcnn.refine_proposals": True},
        {"model.test_cfg.rcnn": dict(refine_proposals=True)},
    ],
)
def test_proposal_refinement_requires_a_head_that_implements_it(options):
    with pytest.raises(UserError, match=r"StandardRoIHead ignores .* model\.roi_head\.type"):
        read_config("faster_rcnn", options)
    with pytest.raises(UserError, match="StandardRoIHead ignores"):
        read_config("small/faster_rcnn", options | {"model.roi_head.type": "StandardRoIHead"})
    cfg = read_config("faster_rcnn", options | {"model.roi_head.type": "RefiningRoIHead"})
    assert cfg.model.test_cfg.rcnn.refine_proposals


def test_unknown_key_in_dict_value_is_rejected():
    with pytest.raises(UserError, match="has no option threshold"):
        read_config("demo", {"model.test_cfg": dict(rcnn=dict(threshold=0.9))})


def test_config_file_variable_is_rejected():
    with pytest.raises(UserError, match="base_lr is only a variable"):
        read_config(RTMDET, dict(base_lr=0.1))


def test_valid_options_absent_from_config_are_applied():
    options = {
        "model.backbone.with_cp": True,
        "model.backbone.deform.modulated": True,
        "model.test_cfg.rcnn.nms.class_agnostic": True,
        "optim_wrapper.clip_grad.max_norm": 1,
        "optim_wrapper.loss_scale": "dynamic",
        "optim_wrapper.optimizer.eps": 1e-6,
        "optim_wrapper.paramwise_cfg.custom_keys.neck.lr_mult": 2,
        "param_scheduler.0.end_factor": 0.9,
        "default_hooks.ema.type": "EMAHook",
        "train_dataloader.pin_memory": True,
        "train_dataloader.dataset.filter_cfg.min_size": 8,
    }
    assert flatten_config(read_config("demo", options).to_dict()).items() >= options.items()


def test_dataset_options_survive_data_flag(shapes, tmp_path):
    dataset = "train_dataloader.dataset"
    options = {f"{dataset}.metainfo.classes": ["star"], f"{dataset}.drop_unlisted_classes": True}
    assert (
        resolve_training_config(
            "demo", shapes, tmp_path, options
        ).model.roi_head.bbox_head.num_classes
        == 1
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("val_evaluator.metric=segm", "--data selects the metrics"),
        (
            "optim_wrapper.paramwise_cfg.custom_keys.backbon3.lr_mult=0",
            "no parameter name contains",
        ),
    ],
)
def test_option_without_effect_is_rejected(option, message, shapes, tmp_path):
    assert message in run_training(shapes, tmp_path, option, via=capture_error)


def test_path_and_numpy_options_become_builtin_values():
    files = [Path("a.json"), Path("b.json")]
    options = {"train_dataloader.dataset.ann_file": files, "randomness.seed": np.int64(3)}
    cfg = read_config("demo", dict(options, load_from=Path("a.pth")))
    assert (cfg.load_from, cfg.train_dataloader.dataset.ann_file) == ("a.pth", ["a.json", "b.json"])
    assert type(cfg.randomness.seed) is int


def test_diagnostic_hooks_keep_base_config_hooks(tmp_path):
    def read_hook_types(text, base):
        config = write_config(tmp_path / f"user{len(list(tmp_path.iterdir()))}.py", text, base)
        return [hook["type"] for hook in read_config(config).custom_hooks]

    expected = ["OffsetStatsHook", "EMAHook", "PipelineSwitchHook"]
    assert read_hook_types('custom_hooks = [dict(type="OffsetStatsHook")]', RTMDET) == expected
    assert read_hook_types("", "user0.py") == expected
    assert read_hook_types('custom_hooks = [dict(type="EMAHook")]', RTMDET) == ["EMAHook"]
    assert read_hook_types("custom_hooks = []", RTMDET) == []


def test_formatted_config_preserves_strings(tmp_path):
    names = ("{{$HOME:x}}", "{{ fileDirname }}", "{{_base_.a}}", "a'b\"c\\d\n", "杯子", "\udcff")
    text = escape_templates(dict(metainfo=dict(classes=names), ann_file=names[1])).pretty_text
    (tmp_path / "saved.py").write_text(text, "utf-8")
    cfg = Config.fromfile(tmp_path / "saved.py")
    assert (cfg.metainfo.classes, cfg.ann_file) == (names, names[1])
