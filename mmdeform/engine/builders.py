"""Add run-specific settings to copies of config sections, so that the saved config omits them."""

import copy
import os
from pathlib import Path

from mmengine import dist
from mmengine.config import Config
from mmengine.device import get_device

from ..checkpoints.pretrained import prefer_hugging_face
from ..config.traversal import (
    LOADERS,
    ConfigNode,
    find_config_node,
    get_detector_config,
    get_metric_configs,
    get_type_name,
)
from ..resolution.splits import get_split_name
from ..utils.output_files import OutputWriter
from .hooks.checkpoints import RedactPathsHook
from .hooks.runtime_info import DeferredRuntimeInfoHook

_MAX_DEFAULT_WORKERS = 8


def prepare_model_config(cfg: Config, pretrained: bool) -> ConfigNode:
    """Return a copy of `cfg.model` for `MODELS.build`.

    If `pretrained` is False, the backbone's `init_cfg` is removed if it names a checkpoint.
    """
    model = copy.deepcopy(cfg.model)
    detector = get_detector_config(dict(model=model))
    if "data_preprocessor" in cfg:
        detector.setdefault("data_preprocessor", copy.deepcopy(cfg.data_preprocessor))
    backbone = find_config_node(detector, "backbone")
    if not pretrained and "checkpoint" in (backbone.get("init_cfg") or {}):
        backbone["init_cfg"] = None
    prefer_hugging_face(backbone)
    if get_type_name(find_config_node(detector, "rpn_head")) == "RPNHead":
        detector["rpn_head"]["type"] = "LeanRPNHead"  # Faster, with the same weights and results.
    preprocessor = find_config_node(detector, "data_preprocessor")
    if get_device() == "cuda" and get_type_name(preprocessor) == "DetDataPreprocessor":
        preprocessor.setdefault("non_blocking", True)
    return model


def prepare_dataloader_config(cfg: Config, loader: str) -> ConfigNode:
    """Return a copy of the config of `loader`, with the device's defaults for unset options."""
    dataloader = copy.deepcopy(cfg[LOADERS[loader]])
    is_cuda = get_device() == "cuda"
    if is_cuda or dataloader.get("persistent_workers") or dataloader.get("prefetch_factor"):
        dataloader.setdefault("num_workers", _get_default_worker_count())
    if is_cuda:
        dataloader.setdefault("pin_memory", True)
        dataloader.setdefault(
            "persistent_workers", loader == "train" and dataloader["num_workers"] > 0
        )
    return dataloader


def _get_default_worker_count() -> int:
    """Return the CPU count per process minus 1, clamped to [1, `_MAX_DEFAULT_WORKERS`]."""
    cpu_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1  # New in Python 3.13.
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_local_size())
    return min(max(1, cpu_count // process_count - 1), _MAX_DEFAULT_WORKERS)


def prepare_evaluator_config(
    cfg: Config, loader: str, writer: OutputWriter, output_directory: Path
) -> ConfigNode | list[ConfigNode]:
    """Return a copy of the evaluator config of `loader`, with its split name and output file."""
    key = f"{loader}_evaluator"
    settings = {key: copy.deepcopy(cfg[key])}
    for metric in get_metric_configs(settings, loader):
        if get_type_name(metric) in ("COCOScores", "FCNMetric"):
            metric["split"] = get_split_name(cfg, loader)
        if get_type_name(metric) == "COCOScores":
            metric.update(
                outfile=str(output_directory / "predictions.json"), command=writer.command
            )
    return settings[key]


def add_required_hooks(
    default_hooks: ConfigNode | None, custom_hooks: list | None, distributed: bool
) -> tuple[ConfigNode, list]:
    """Return copies of `default_hooks` and `custom_hooks` with the required hooks added."""
    default_hooks, custom_hooks = dict(default_hooks or {}), list(custom_hooks or ())
    checkpoint_hook = default_hooks.get("checkpoint", dict(interval=1))
    if isinstance(checkpoint_hook, dict) and get_type_name(checkpoint_hook) in (
        "",
        "CheckpointHook",
    ):
        default_hooks["checkpoint"] = dict(checkpoint_hook, type="SafeCheckpointHook")
    if default_hooks.setdefault("report", dict(type="ReportHook")) is None:
        del default_hooks["report"]
    if get_device() == "cuda":
        default_hooks.setdefault("runtime_info", DeferredRuntimeInfoHook())
    required = ["StopOnNaNHook", "ScoresHook", "HistoryHook", "ProgressHook"]
    if distributed:  # Otherwise each process validates with its own BatchNorm statistics.
        required.append("SyncBuffersHook")
    hooks = *default_hooks.values(), *custom_hooks
    present = [get_type_name(hook) for hook in hooks if isinstance(hook, dict)]
    custom_hooks += [dict(type=name) for name in required if name not in present]
    return default_hooks, [*custom_hooks, RedactPathsHook()]
