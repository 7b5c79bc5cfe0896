"""Configs and commands that run upstream mmdet for comparison with mmdeform's commands."""

import json
from pathlib import Path

import torch
from mmengine import Config
from processes import require_environment_variable

from mmdeform.checkpoints.io import read_weights
from mmdeform.config import read_config
from mmdeform.config.task import set_class_count

PEER_DIRECTORY = Path(__file__).parent


def get_compiled_python() -> str:
    return require_environment_variable(
        "MMDEFORM_COMPILED_PYTHON", "the Python of an environment with compiled mmcv"
    )


def get_upstream_command() -> list[object]:
    """Return the command prefix for mmdet's tools. The caller appends "train" or "test"."""
    return [
        "env",
        "MMDEFORM_NO_IMPORT_HOOK=1",
        get_compiled_python(),
        PEER_DIRECTORY / "run_mmdet_tool.py",
    ]


def create_upstream_config(
    name: str, splits: dict[str, tuple[Path, Path]], temporary_directory: Path
) -> Config:
    """Return config `name`, modified to run without mmdeform and without downloads.

    `splits` maps "train" and "val" to (COCO annotation file, image directory).
    """
    cfg = read_config(name)
    categories = json.loads(splits["train"][0].read_bytes())["categories"]
    classes = [category["name"] for category in categories]
    set_class_count(cfg.model, len(classes))
    for loader, (file, images) in dict(splits, test=splits["val"]).items():
        dataset = cfg[f"{loader}_dataloader"].dataset
        dataset.update(data_root=None, ann_file=str(file), metainfo=dict(classes=classes))
        dataset.data_prefix = dict(img=str(images))
    cfg.val_evaluator.ann_file = cfg.test_evaluator.ann_file = str(splits["val"][0])
    weights = read_weights(f"hf://timm/resnet{cfg.model.backbone.depth}.tv_in1k")
    torch.save(weights, temporary_directory / "backbone.pth")
    cfg.model.backbone.init_cfg.checkpoint = str(temporary_directory / "backbone.pth")
    return cfg
