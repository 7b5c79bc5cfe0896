"""Compare a deformable config with its non-deformable baseline by training on several seeds."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock
from mmdet.registry import MODELS
from mmengine import dist
from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.registry import DefaultScope
from torch import nn

from ..analysis.offset_ablation import find_deformable_layers
from ..checkpoints.io import read_weights
from ..checkpoints.metadata import get_state_dict
from ..config import get_config_name, read_config, wrap_config_errors
from ..config.baseline import create_baseline_config
from ..config.loader import ConfigSource
from ..config.traversal import flatten_config, get_dataset_configs, to_builtin_types
from ..datasets.content_hash import compute_dataset_hash, compute_file_hash
from ..datasets.listing import format_truncated_list
from ..datasets.synthetic import DEMO
from ..engine import builders
from ..engine.work_dir import contains_run
from ..errors import UserError
from ..evaluation.comparison import Comparison, Run
from ..utils.atomic_write import encode_json
from ..utils.output_files import OutputWriter, create_directory_lock, iterate_numbered_directories
from ..utils.validation import require_integer
from .data_options import DataOptions, PathLike
from .runs import get_pretrained_name, train

_IDENTITY_NAME, _RUN_NAME, _RESULTS_NAME = "settings.json", "run.json", "ablation.json"
_RANK_VARIABLES = dict(slurm="SLURM_PROCID", mpi="OMPI_COMM_WORLD_RANK")  # By launcher name.


@dataclasses.dataclass
class Ablation:
    comparison: Comparison
    work_dir: Path

    def __str__(self) -> str:
        return str(self.comparison)


def ablate(
    config: ConfigSource,
    *,
    seeds: int = 3,
    pretrained: bool | PathLike = False,
    work_dir: PathLike | None = None,
    cfg_options: Mapping[str, object] | None = None,
    **train_kwargs: Any,
) -> Ablation:
    """Run `mmdeform ablate`. `train_kwargs` are passed to `train`.

    Runs in `work_dir` are reused or resumed only if the config, `train_kwargs`, and the contents of
    the data and initial weights are all unchanged.
    """
    seeds = require_integer("--seeds", seeds)
    cfg, options = read_config(config, cfg_options), dict(cfg_options or {})
    if not cfg.get("val_cfg"):
        raise UserError(f"ablate compares validation metrics, but {cfg.filename} has no val_cfg")
    if cfg.get("resume"):
        raise UserError("ablate always resumes its runs; remove `resume` from the config")
    if pretrained not in (False, None):  # Both models start from the same weights.
        cfg.load_from = get_pretrained_name(create_baseline_config(cfg), pretrained, options)
        options.pop("load_from", None)
    configs = dict(deformable=cfg, plain=_create_baseline(cfg))
    identity = _compute_identity(cfg, options, train_kwargs)
    directory = Path(work_dir or _find_default_directory(cfg, identity))
    first_seed = (cfg.get("randomness") or {}).get("seed") or 0
    outputs = OutputWriter("ablate")

    def load_or_train_run(name: str, seed: int) -> Run:
        run_path = directory / f"{name}_seed{seed}" / _RUN_NAME
        if not run_path.exists():
            overrides = _filter_overrides(configs[name], options) | {"randomness.seed": seed}
            result = train(
                configs[name],
                work_dir=run_path.parent,
                resume=any(run_path.parent.glob("*.pth")),
                cfg_options=overrides,
                **train_kwargs,
            )
            if _compute_identity(cfg, options, train_kwargs) != identity:
                raise UserError(
                    "the dataset or a weights file changed during training in "
                    f"{run_path.parent}, so the run cannot be compared"
                )
            run = Run(seed, result.split, result.metrics, **result.cost._asdict())
            if dist.is_main_process():
                outputs.write_file(run_path, encode_json(run._asdict(), 2))
            return run
        print_log(f"Reusing the finished run in {run_path.parent}.")
        return Run(**json.loads(run_path.read_bytes()))

    with contextlib.ExitStack() as locks:
        # `train` initializes the process group, so the rank is only in the environment.
        rank_variable = _RANK_VARIABLES.get(train_kwargs.get("launcher", ""), "RANK")
        is_main_process = os.environ.get(rank_variable, "0") == "0"
        if is_main_process:
            _acquire_lock(directory, locks)
        if differences := _find_differences(directory, identity):
            raise UserError(
                f"{directory} contains runs with different settings or data "
                f"({format_truncated_list(differences, 3)}); choose another --work-dir"
            )
        if is_main_process and not _contains_runs(directory):
            outputs.write_file(directory / _IDENTITY_NAME, identity)
        runs: dict[str, list[Run]] = {name: [] for name in configs}
        for seed in range(first_seed, first_seed + seeds):
            for name in configs:
                run_count = sum(map(len, runs.values()))
                label = "baseline" if name == "plain" else "deformable model"
                print_log(f"Run {run_count + 1} of {2 * seeds}: the {label}, seed {seed}.")
                runs[name].append(load_or_train_run(name, seed))
        comparison = Comparison(runs["plain"], runs["deformable"])
        if is_main_process:
            content = encode_json(comparison.to_dict(), 2)
            outputs.write_default_file(directory / _RESULTS_NAME, content)
    return Ablation(comparison, directory)


def _create_baseline(cfg: Config) -> Config:
    """Return a copy of `cfg` without deformable layers.

    If the model has deformable layers that cannot be removed, the copy sets `no_offsets=True`.
    """
    baseline = create_baseline_config(cfg)
    with DefaultScope.overwrite_default_scope("mmdet"), wrap_config_errors(cfg.filename):
        model = MODELS.build(builders.prepare_model_config(baseline, pretrained=False))
    if cfg.get("load_from"):
        _require_baseline_weights(cfg.load_from, model)
    if find_deformable_layers(model):
        baseline.no_offsets = True
    elif baseline.model == cfg.model:
        raise UserError(f"{cfg.filename} has no deformable layer, so there is nothing to ablate")
    return baseline


def _require_baseline_weights(checkpoint_name: PathLike, baseline: nn.Module) -> None:
    """Raise `UserError` if the checkpoint has offset weights that `baseline` cannot load."""
    state = get_state_dict(read_weights(str(checkpoint_name)))
    offset_keys = sorted(key for key in state.keys() - baseline.state_dict() if "offset" in key)
    if offset_keys:
        raise UserError(
            f"ablate starts both models from {checkpoint_name}, so it must be a checkpoint of a "
            f"non-deformable model, but it contains {format_truncated_list(offset_keys, 3)}"
        )


def _compute_identity(
    cfg: Config, options: Mapping[str, object], train_kwargs: Mapping[str, Any]
) -> bytes:
    """Return JSON bytes with all inputs that determine the metrics of a run, except the seed."""
    data_cfg = copy.deepcopy(cfg)
    data_fields = {field.name for field in dataclasses.fields(DataOptions)}
    data_kwargs = {name: value for name, value in train_kwargs.items() if name in data_fields}
    DataOptions(**data_kwargs).apply(data_cfg, ["train", "val"], options)
    identity: dict[str, object] = {
        name: os.path.realpath(value) if _is_existing_path(value) else value
        for name, value in train_kwargs.items()
        if value is not None and value is not False and name not in ("device", "launcher")
    }
    identity["config"] = cfg.to_dict()
    identity["file_hashes"] = {  # For example, of `load_from` and the backbone weights.
        key: compute_file_hash(value)
        for key, value in flatten_config(cfg.to_dict()).items()
        if isinstance(value, (str, os.PathLike)) and os.path.isfile(value)
    }
    with DefaultScope.overwrite_default_scope("mmdet"), wrap_config_errors(cfg.filename):
        for split in ("train", "val"):
            identity[f"{split}_data"] = [
                compute_dataset_hash(dataset)
                for dataset in get_dataset_configs(data_cfg, split)
                if dataset.get("ann_file") != DEMO
            ]
    return encode_json(to_builtin_types(identity), 2)


def _is_existing_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and os.path.exists(value)


def _contains_runs(directory: Path) -> bool:
    run_directories = directory.glob("*_seed*")
    return any(contains_run(path) or (path / _RUN_NAME).exists() for path in run_directories)


def _find_differences(directory: Path, identity: bytes) -> list[str]:
    """Return the dotted keys whose values differ between `identity` and `directory`'s settings.

    The list is empty if `directory` contains no run.
    """
    if not _contains_runs(directory):
        return []
    path = directory / _IDENTITY_NAME
    stored = flatten_config(json.loads(path.read_bytes())) if path.exists() else {}
    current = flatten_config(json.loads(identity))
    return sorted(key for key in stored | current if stored.get(key) != current.get(key))


def _find_default_directory(cfg: Config, identity: bytes) -> Path:
    candidates = iterate_numbered_directories(Path("work_dirs", f"{get_config_name(cfg)}_ablation"))
    return next(path for path in candidates if not _find_differences(path, identity))


def _acquire_lock(directory: Path, locks: contextlib.ExitStack) -> None:
    try:
        locks.enter_context(create_directory_lock(directory))
    except filelock.Timeout:
        raise UserError(f"another run is using {directory}; choose another --work-dir") from None


def _filter_overrides(cfg: Config, options: Mapping[str, object]) -> dict[str, object]:
    """Return `options` without the `model.*` options whose values are not in `cfg.model`.

    `cfg` already includes the returned options. They are also passed to `train`, so that
    auto-configuration does not change their values.
    """
    model_values = flatten_config(dict(model=cfg.model)).items()
    return {
        key: value
        for key, value in options.items()
        if not key.startswith("model.") or flatten_config(value, key).items() <= model_values
    }
