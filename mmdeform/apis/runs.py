"""Train or evaluate a config. These functions convert their arguments into runner settings."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmdet.registry import RUNNERS
from mmengine import dist
from mmengine.config import Config
from mmengine.utils.dl_utils import set_multi_processing

from ..checkpoints import Checkpoint
from ..checkpoints.config_sanitizer import create_test_config
from ..checkpoints.io import find_latest_checkpoint
from ..checkpoints.lookup import find_pretrained_url
from ..config import get_config_name, read_config
from ..config.epochs import set_epochs
from ..config.loader import ConfigSource
from ..config.options import FULL_KEYS, Options
from ..config.overrides import Overrides
from ..config.traversal import LOADERS, get_annotation_paths, get_dataset_configs, normalize_value
from ..config.tta import enable_tta
from ..engine import SafeRunner
from ..engine import work_dir as work_dirs
from ..engine.device import use_device
from ..engine.hooks.history import Cost, get_run_cost
from ..engine.hooks.metrics import get_evaluation_result
from ..engine.logs import close_logs
from ..errors import UserError
from ..evaluation import COCOScores
from ..evaluation.dumps import DumpCOCOResults, DumpPickle
from ..resolution import stored_settings
from ..resolution.data_sources import use_split_for_test
from ..resolution.resolver import Stage
from ..resolution.splits import get_split_name
from ..utils.validation import require_integer
from .data_options import DataOptions, PathLike


@dataclasses.dataclass
class TrainResult:
    checkpoint: Path | None  # The last checkpoint, or None if this machine saved no checkpoint.
    metrics: dict[str, float]  # The content of `metrics.json`.
    work_dir: Path
    split: str | None  # The evaluated split.
    cost: Cost


def train(
    config: ConfigSource,
    *,
    work_dir: PathLike | None = None,
    epochs: int | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    pretrained: bool | PathLike = False,
    resume: bool | PathLike = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    device: str | None = None,
    cfg_options: Options | None = None,
    launcher: str | None = None,
    **data_kwargs: PathLike | int | None,
) -> TrainResult:
    """Run `mmdeform train` on `config`, and return the last checkpoint and the metrics.

    Each keyword argument corresponds to a flag. `data_kwargs` are passed to `DataOptions`.
    """
    configured, data = read_config(config, cfg_options), DataOptions.from_kwargs(data_kwargs)
    Stage.TRAIN.get_loaders(configured)
    options = dict(cfg_options or {})

    def apply_flags(base: Config, merged_options: Options) -> Config:
        cfg = copy.deepcopy(base)
        data.apply(cfg, ["train", "val"], merged_options)
        if epochs is not None:
            set_epochs(cfg, require_integer("--epochs", epochs))
        _set_sizes(cfg, "train", size, batch_size)
        _set_learning_rate(cfg, lr, auto_scale_lr)
        if amp:
            cfg.optim_wrapper.type = "AmpOptimWrapper"
        return cfg

    cfg = apply_flags(configured, options)
    flags = {
        "--epochs": ("max_epochs", epochs),
        "--lr": ("lr", lr),
        "--batch-size": ("batch_size", batch_size),
    }
    warnings = [
        f"{flag} overrides {FULL_KEYS[name]} in --cfg-options."
        for flag, (name, value) in flags.items()
        if value is not None and FULL_KEYS[name] in options
    ]
    resume = resume or (cfg.get("resume", False) and (cfg.get("load_from") or True))
    if pretrained not in (False, None):
        cfg.load_from = get_pretrained_name(configured, pretrained, options)
        if "load_from" in options:
            warnings.append("--pretrained overrides load_from in --cfg-options.")
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(_initialize_processes(cfg, launcher, device))
        directory = work_dir or _get_configured_work_dir(cfg, bool(resume), "work_dir" in options)
        if not directory:
            default = Path("work_dirs", get_config_name(cfg))
            resumed = _find_run_to_resume(cfg, default, data.has_dataset) if resume else None
            directory = stack.enter_context(work_dirs.choose_default_work_dir(default, resumed))
        cfg.work_dir = os.fspath(directory)
        resume_path = _find_resume_path(cfg, resume)
        stack.enter_context(work_dirs.lock_work_dir(cfg, resume_path))
        checkpoint = Checkpoint.from_file(resume_path) if resume_path else None
        if checkpoint:
            changed = stored_settings.select_changed_options(options, checkpoint)
            keys = stored_settings.TRAINING_KEYS + stored_settings.HOOK_KEYS
            restored = stored_settings.restore_stored_settings(
                configured, checkpoint, changed, keys
            )
            requested, cfg = cfg, apply_flags(restored, changed)
            warnings += stored_settings.collect_resume_warnings(requested, cfg, changed)
        elif resume:
            warnings.append(f"{directory} has no checkpoint to resume, so a new run starts.")
        cfg.work_dir, cfg.launcher = os.fspath(directory), launcher
        cfg.resume, cfg.load_from = bool(resume_path), resume_path or cfg.get("load_from")
        if epochs is not None:
            options[FULL_KEYS["max_epochs"]] = epochs
        with work_dirs.mark_run_started(Path(directory), _get_dataset_id(cfg)):
            runner = stack.enter_context(_create_runner(cfg, Overrides(options), checkpoint))
            del checkpoint  # The runner frees the checkpoint after loading it.
            for warning in warnings:
                runner.logger.warning(warning)
            runner.prepare_stage(runner.training_stage)
        runner.train()
        metrics = get_evaluation_result(runner).metrics
        return TrainResult(
            find_latest_checkpoint(work_dirs.get_checkpoint_directory(cfg)),
            metrics,
            Path(directory),
            get_split_name(runner.cfg, "val") if metrics else None,
            get_run_cost(runner),
        )


def evaluate(
    checkpoint: PathLike,
    config: ConfigSource | None = None,
    *,
    split: str | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    tta: bool = False,
    no_offsets: bool | str | Sequence[str] = False,
    out: PathLike | None = None,
    show_dir: PathLike | None = None,
    work_dir: PathLike | None = None,
    device: str | None = None,
    cfg_options: Options | None = None,
    launcher: str | None = None,
    **data_kwargs: PathLike | int | None,
) -> dict[str, float]:
    """Run `mmdeform test`, and return the content of `metrics.json`.

    If `config` is None, the config and the dataset stored in `checkpoint` are used.
    """
    if out is not None and Path(out).suffix.lower() not in (".json", ".pkl", ".pickle"):
        raise UserError(f"--out must end in .json or .pkl, got {out}")
    cfg = None if config is None else read_config(config, cfg_options)
    trained, data = (
        Checkpoint.from_file(os.fspath(checkpoint)),
        DataOptions.from_kwargs(data_kwargs),
    )
    if cfg is None:
        cfg = read_config(create_test_config(trained), cfg_options)
    Stage.TEST.get_loaders(cfg)
    data.apply(cfg, ["train" if split == "train" else "val"], cfg_options)
    if split is not None:
        cfg.test_split = split
    elif data.val_ann and not data.test_ann:  # Evaluate the file that the user named.
        use_split_for_test(cfg, "val")
    _set_sizes(cfg, "test", size, batch_size)
    if tta:
        enable_tta(cfg)
    if no_offsets:
        cfg.no_offsets = no_offsets
    if show_dir is not None:
        hook = dict(type="PictureHook", test_out_dir=os.path.abspath(show_dir))
        cfg.default_hooks = dict(cfg.get("default_hooks") or {}, visualization=hook)
    subdirectory = "test_no_offsets" if no_offsets else "test"
    if no_offsets and work_dir and work_dirs.contains_run(Path(work_dir)):
        work_dir = Path(work_dir, subdirectory)
    cfg.work_dir = os.fspath(work_dir or _get_default_test_parent(cfg, trained) / subdirectory)
    cfg.load_from, cfg.resume = trained.name, False
    with (
        _initialize_processes(cfg, launcher, device) as cfg.launcher,
        _create_runner(cfg, Overrides(cfg_options or {}), trained) as runner,
    ):
        if out is not None:
            _add_prediction_dump(runner, Path(out))
        runner.test()
        return get_evaluation_result(runner).metrics


def get_pretrained_name(cfg: Config, pretrained: bool | PathLike, options: Options) -> str:
    """Return the path or URL of the checkpoint that `pretrained` selects.

    If `pretrained` is True, the URL for `cfg` is looked up in mmdet's model index.
    """
    if pretrained is True:
        return find_pretrained_url(cfg, Overrides(options))
    if not pretrained:
        raise UserError(f"--pretrained must name a checkpoint, got {pretrained!r}")
    return os.fspath(pretrained)


def _set_sizes(cfg: Config, loader: str, image_size: int | None, batch_size: int | None) -> None:
    if image_size is not None:
        cfg.override_size = normalize_value(image_size)
    if batch_size is not None:
        batch_size = require_integer("--batch-size", batch_size)
        cfg[LOADERS[loader]] = dict(cfg[LOADERS[loader]], batch_size=batch_size)


def _set_learning_rate(cfg: Config, lr: float | None, auto_scale_lr: bool) -> None:
    scaling = cfg.get("auto_scale_lr") or {}
    if auto_scale_lr and "base_batch_size" not in scaling:
        raise UserError("--auto-scale-lr requires auto_scale_lr.base_batch_size in the config")
    if lr is not None:
        cfg.override_lr = normalize_value(lr)
    if scaling and (auto_scale_lr or lr is not None):  # Only --auto-scale-lr scales --lr.
        scaling["enable"] = auto_scale_lr


def _get_default_test_parent(cfg: Config, checkpoint: Checkpoint) -> Path:
    if cfg.get("work_dir"):
        return Path(cfg.work_dir)
    if cfg.filename:
        return Path("work_dirs", get_config_name(cfg))
    directory = Path(checkpoint.name).parent
    return directory if work_dirs.contains_run(directory) else Path("work_dirs")


def _add_prediction_dump(runner: SafeRunner, output_path: Path) -> None:
    evaluator = runner.test_evaluator
    if output_path.suffix.lower() != ".json":
        evaluator.metrics.append(DumpPickle(output_path))
    elif any(isinstance(metric, COCOScores) for metric in evaluator.metrics):
        evaluator.metrics.append(DumpCOCOResults(output_path))
    else:
        raise UserError("--out FILE.json requires a detector and --data; use FILE.pkl")
    evaluator.dataset_meta = evaluator.dataset_meta  # The setter also updates the new metric.


@contextlib.contextmanager
def _initialize_processes(cfg: Config, launcher: str | None, device: str | None) -> Iterator[str]:
    """Select `device`, and yield the resolved `launcher`.

    Initialize the process group, unless `launcher` is "none" or the group exists.
    """
    launcher = launcher or ("pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none")
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise UserError("--launcher pytorch requires torchrun --nproc-per-node N -m mmdeform")
    if launcher != "none" and ":" in str(device):
        raise UserError(f"each process selects its own GPU, so --device cannot be {device}")
    with use_device(device):
        if launcher != "none" and not dist.is_distributed():
            env_cfg = cfg.get("env_cfg", {})
            set_multi_processing(**env_cfg.get("mp_cfg", {}))
            dist.init_dist(launcher, **env_cfg.get("dist_cfg", {}))
        yield launcher


@contextlib.contextmanager
def _create_runner(
    cfg: Config, overrides: Overrides, checkpoint: Checkpoint | None
) -> Iterator[SafeRunner]:
    runner_type = cfg.get("runner_type", "Runner")
    runner_class = SafeRunner if runner_type == "Runner" else RUNNERS.get(runner_type)
    if not (isinstance(runner_class, type) and issubclass(runner_class, SafeRunner)):
        raise UserError(f"runner_type must be SafeRunner or a subclass of it, got {runner_type}")
    # With these keys, mmdet's tools run the saved config in the same way.
    cfg.runner_type = runner_class.__name__
    cfg.setdefault("custom_imports", dict(imports=["mmdeform"]))
    runner = runner_class.from_cfg(cfg, overrides, checkpoint)
    del checkpoint
    try:
        yield runner
    finally:
        close_logs(runner)


def _get_configured_work_dir(cfg: Config, resume: bool, is_override: bool) -> PathLike | None:
    """Return `cfg.work_dir`, or the directory of `cfg.filename` when a saved config is resumed.

    A saved config is in the work directory of its run, even if that directory was moved.
    """
    directory = Path(cfg.filename or "config").parent
    is_saved_config = "launcher" in cfg.text and cfg.get("work_dir")
    if resume and is_saved_config and not is_override and work_dirs.contains_run(directory):
        return directory
    return cfg.get("work_dir")


def _find_run_to_resume(cfg: Config, default: Path, has_dataset_flag: bool) -> Path | None:
    """Return the work directory of the most recently started run, or None if there is no run.

    If `has_dataset_flag` is True, only the runs on the dataset of `cfg` are considered.
    """
    return work_dirs.find_last_started_run(
        default, _get_dataset_id(cfg) if has_dataset_flag else None
    )


def _find_resume_path(cfg: Config, resume: bool | PathLike) -> str | None:
    directory = work_dirs.get_checkpoint_directory(cfg)
    path = find_latest_checkpoint(directory) if resume is True else resume
    if len(set(dist.all_gather_object(Path(path).name if path else None))) > 1:
        raise UserError(f"--resume requires the last checkpoint in {directory} on every machine")
    return os.fspath(path) if path else None


def _get_dataset_id(cfg: Config) -> str:
    """Return the canonical paths of the training annotations of `cfg`, one path per line."""
    datasets = get_dataset_configs(cfg, "train")
    return "\n".join(
        os.path.realpath(p) for dataset in datasets for p in get_annotation_paths(dataset)
    )
