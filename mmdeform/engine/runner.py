"""mmengine's runner, extended to resolve its config before it builds the model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mmengine.registry
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.fileio import get_file_backend
from mmengine.fileio.backends import LocalBackend
from mmengine.hooks import EMAHook
from mmengine.logging import MMLogger
from mmengine.model import BaseTTAModel
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, LogProcessor, Runner
from mmengine.visualization import Visualizer
from torch import nn

from ..analysis.offset_ablation import disable_offsets
from ..checkpoints import Checkpoint
from ..checkpoints.io import find_latest_checkpoint
from ..checkpoints.loading import load_all_weights, load_fine_tuning_weights
from ..checkpoints.local_paths import redact_paths, write_path_map
from ..checkpoints.metadata import create_record
from ..checkpoints.pretrained import validate_pretrained_depth
from ..config import read_config, wrap_config_errors
from ..config.formatting import escape_templates
from ..config.options import validate_parameter_patterns
from ..config.overrides import Overrides
from ..config.traversal import get_dataset_configs, get_detector_config
from ..datasets.listing import format_truncated_list
from ..errors import UserError
from ..resolution import stored_settings
from ..resolution.resolver import ResolvedConfig, Stage, resolve_config
from ..resolution.splits import find_missing_files
from ..utils.memory import release_freed_memory
from ..utils.output_files import OutputWriter
from . import builders, console, logs, work_dir
from .hooks import ProgressHook
from .hooks.common import create_divergence_error, unwrap_model
from .hooks.metrics import get_score_threshold, set_score_threshold
from .resume import adopt_run_outputs, require_training_state, restore_training_state


class _PlaceholderModel(nn.Module):
    """A placeholder model for `Runner.__init__`, which runs before the classes are known."""


@mmengine.registry.RUNNERS.register_module()  # The registry that mmdet's train.py uses.
@RUNNERS.register_module()
class SafeRunner(Runner):
    """A runner that takes its classes from the dataset, validates weights and saves atomically.

    The config is resolved and the model is built when a stage begins, or on first use of `model`.
    """

    _resume: bool
    _randomness_cfg: dict
    _load_from: str | None
    optim_wrapper: OptimWrapper | dict

    def __init__(self, model: object, *args: object, cfg: Config | dict, **kwargs: object) -> None:
        cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        self.overrides: Overrides | None = None
        self.checkpoint: Checkpoint | None = None  # Caches `load_from` until it is loaded.
        self.resolved: ResolvedConfig | None = None
        self.write_errors: list[OSError] = []  # From hooks. The first is raised after the run.
        self._is_fine_tuning = False
        for loader in ("train", "val"):  # A test may evaluate a dataloader that has no loop.
            if kwargs.get(f"{loader}_cfg") is None:
                kwargs[f"{loader}_dataloader"] = None
        if kwargs.get("val_cfg") is None:
            kwargs["val_evaluator"] = None
        with wrap_config_errors(cfg.filename):
            # An empty `cfg` keeps mmengine from logging and saving the unresolved config.
            super().__init__(_PlaceholderModel(), *args, cfg=Config(), **kwargs)
        self._set_config(cfg)
        del self.model

    @classmethod
    def from_cfg(
        cls,
        cfg: Config | dict,
        overrides: Overrides | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> "SafeRunner":
        """Return a runner for `cfg`.

        `checkpoint` is the content of `cfg.load_from`, if the caller has already read that file.
        `overrides` defaults to the values that differ between `cfg` and `cfg.filename`.
        """
        cfg = cfg if isinstance(cfg, Config) else Config(cfg)
        cfg = read_config(cfg) if overrides is None else copy.deepcopy(cfg)
        cfg.setdefault("default_scope", "mmdet")
        cfg.setdefault("experiment_name", Path(cfg.filename or "config").stem)
        runner = super().from_cfg(cfg)
        runner.overrides, runner.checkpoint = overrides, checkpoint
        return runner

    def _set_config(self, cfg: Config) -> None:
        # Otherwise mmengine runs yapf for half a second at every checkpoint.
        self.cfg = Config(cfg._cfg_dict, cfg.text, cfg.filename, format_python_code=False)

    # Resolution and building

    @functools.cached_property
    def model(self) -> nn.Module:
        datasets = get_dataset_configs(self.cfg, "train")
        can_train = datasets and not find_missing_files(datasets)
        self.prepare_stage(self.training_stage if can_train else Stage.TEST)
        return self.model

    @property
    def training_stage(self) -> Stage:
        return Stage.RESUME if self._find_resume_path() else Stage.TRAIN

    def prepare_stage(self, stage: Stage) -> ResolvedConfig:
        """Resolve the config for `stage`, and build the model if it is not built yet."""
        previous, directory = self.resolved, Path(self.work_dir)
        if previous and set(stage.get_loaders(self.cfg)) <= previous.splits.keys():
            return previous
        if previous is None:
            self._prepare_checkpoint(stage)
        resolved = self.resolved = resolve_config(
            self.cfg, stage, self.checkpoint, self.overrides, directory, previous
        )
        while resolved.messages:
            self.logger.info(resolved.messages.pop(0))
        while resolved.warnings:
            self.logger.warning(resolved.warnings.pop(0))
        if previous is None:
            self._is_fine_tuning = stage is Stage.TRAIN
            self._build_resolved_model()
        for loader in stage.get_loaders(self.cfg):
            setattr(
                self, f"_{loader}_dataloader", builders.prepare_dataloader_config(self.cfg, loader)
            )
            if loader != "train":
                location = work_dir.get_output_location(directory, stage.is_training)
                evaluator = builders.prepare_evaluator_config(self.cfg, loader, *location)
                setattr(self, f"_{loader}_evaluator", evaluator)
        if stage.is_training and isinstance(self.optim_wrapper, dict):
            self.optim_wrapper = copy.deepcopy(self.cfg.optim_wrapper)
            self.param_schedulers = copy.deepcopy(self.cfg.get("param_scheduler"))
            self.auto_scale_lr = self.cfg.get("auto_scale_lr")
        return resolved

    def _prepare_checkpoint(self, stage: Stage) -> None:
        """Read the checkpoint that `stage` loads, and restore its settings when resuming.

        In a test, `cfg.resume` only selects the weights to load.
        """
        is_external_caller = self.overrides is None
        overrides = self.overrides = self.overrides or Overrides.from_file_diff(self.cfg)
        self._load_from = self._find_resume_path() or self._load_from
        self._resume = self._resume and stage.is_training
        checkpoint = self._read_checkpoint(self._load_from) if self._load_from else None
        if checkpoint is None or stage is not Stage.RESUME:
            return
        require_training_state(checkpoint)
        if is_external_caller and self.cfg.filename:  # `apis.train` restores the settings itself.
            requested = self.cfg
            options = stored_settings.select_changed_options(overrides.options, checkpoint)
            keys = stored_settings.TRAINING_KEYS  # The hooks exist already.
            self._set_config(
                stored_settings.restore_stored_settings(requested, checkpoint, options, keys)
            )
            self._train_loop, self._val_loop = self.cfg.train_cfg, self.cfg.get("val_cfg")
            self._randomness_cfg = self.cfg.get("randomness", self._randomness_cfg)
            for warning in stored_settings.collect_resume_warnings(requested, self.cfg, options):
                self.logger.warning(warning)

    def _build_resolved_model(self) -> None:
        self.logger.info(f"Config:\n{self.cfg.pretty_text}", extra=console.LOG_FILE_ONLY)
        self.visualizer.add_config(escape_templates(self.cfg.to_dict(), use_formatter=False))
        if self._randomness_cfg.get("seed") is not None:  # The caller may have used the generators.
            self.set_randomness(**self._randomness_cfg)
        with wrap_config_errors(self.cfg.filename), console.log_upstream_warnings(self.logger):
            model = self.build_model(builders.prepare_model_config(self.cfg, not self._load_from))
            detector = model.module if isinstance(model, BaseTTAModel) else model
            if layers := disable_offsets(detector, self.cfg.get("no_offsets")):
                self.logger.info(f"Offsets are disabled in {format_truncated_list(layers, 6)}.")
            self._model_name = type(model).__name__
            self.model = self.wrap_model(self.cfg.get("model_wrapper_cfg"), model)

    def _init_model_weights(self) -> None:
        if backbone := getattr(unwrap_model(self), "backbone", None):
            validate_pretrained_depth(backbone)
        super()._init_model_weights()

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if isinstance(model, _PlaceholderModel):
            return model
        return super().wrap_model(model_wrapper_cfg, model)

    def _build_loop(self, stage: Stage, build: Callable, loop: BaseLoop | dict) -> BaseLoop:
        reader = self.prepare_stage(stage).reader
        with wrap_config_errors(self.cfg.filename), reader.share_with_datasets():
            return build(loop)

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        return self._build_loop(self.training_stage, super().build_train_loop, loop)

    def build_val_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        return self._build_loop(Stage.VAL, super().build_val_loop, loop)

    def build_test_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        loop = self._build_loop(Stage.TEST, super().build_test_loop, loop)
        self._is_fine_tuning = False
        return loop

    def build_optim_wrapper(self, optim_wrapper: OptimWrapper | dict) -> OptimWrapper:
        parameter_names = [name for name, _ in self.model.named_parameters()]
        validate_parameter_patterns((self.overrides or Overrides()).options, parameter_names)
        with wrap_config_errors(self.cfg.filename):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: list | dict) -> list | dict:
        with wrap_config_errors(self.cfg.filename):
            return super().build_param_scheduler(scheduler)

    def register_hooks(
        self, default_hooks: dict | None = None, custom_hooks: list | None = None
    ) -> None:
        super().register_hooks(
            *builders.add_required_hooks(default_hooks, custom_hooks, self.distributed)
        )

    # Logging

    def setup_env(self, env_cfg: dict) -> None:
        super().setup_env(env_cfg)
        self._timestamp = logs.find_unused_timestamp(self.timestamp, self.work_dir)

    def build_logger(self, *args: object, **kwargs: object) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        console.configure_console(logger)
        logs.attach_package_logger(logger)
        return logger

    def build_evaluator(self, evaluator: Evaluator | list | dict) -> Evaluator:
        built = super().build_evaluator(evaluator)
        # The console shows only the table of `ScoresHook`.
        built.evaluate = console.redirect_to_log_file(self.logger)(built.evaluate)
        return built

    def build_log_processor(self, log_processor: LogProcessor | dict) -> LogProcessor:
        if isinstance(log_processor, dict):
            log_processor = {"mean_pattern": logs.AVERAGED_SCALARS_PATTERN, **log_processor}
        return super().build_log_processor(log_processor)

    def build_visualizer(self, visualizer: Visualizer | dict | None = None) -> Visualizer:
        if isinstance(visualizer, dict):  # A fixed name would return an earlier run's instance.
            visualizer = dict(visualizer, name=self.experiment_name)
        return super().build_visualizer(visualizer)

    # Running

    def _find_resume_path(self) -> str | None:
        if not self._resume:
            return None
        latest = find_latest_checkpoint(work_dir.get_checkpoint_directory(self.cfg))
        return self._load_from or (str(latest) if latest else None)

    def train(self) -> nn.Module:
        with work_dir.lock_work_dir(self.cfg, self._find_resume_path()):
            stage = self.training_stage
            if self._resume and stage is Stage.TRAIN:
                self.logger.info(f"{self.work_dir} has no checkpoint, so a new run starts.")
                self._resume = self.cfg.resume = False
            self.prepare_stage(stage)
            if is_main_process():
                self._save_config()
                if self.checkpoint and stage is Stage.RESUME:
                    adopt_run_outputs(self.checkpoint, work_dir.get_checkpoint_directory(self.cfg))
            return self._run_stage(super().train)

    def val(self) -> dict:
        return self._run_stage(super().val)

    def test(self) -> dict:
        return self._run_stage(super().test)

    def _run_stage[Result](self, run: Callable[[], Result]) -> Result:
        with console.log_upstream_warnings(self.logger), self._release_resources():
            result = run()
        if self.write_errors:
            raise self.write_errors[0]
        return result

    @contextlib.contextmanager
    def _release_resources(self) -> Iterator[None]:
        """After the block, close the progress bars and stop the persistent dataloader workers."""
        try:
            yield
        finally:
            for hook in self.hooks:
                if isinstance(hook, ProgressHook):
                    hook.close()
            # If the garbage collector stops the workers later, each one times out after 5 s.
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                if iterator := getattr(getattr(loop, "dataloader", None), "_iterator", None):
                    iterator._shutdown_workers()
                    loop.dataloader._iterator = None

    def dump_config(self) -> None:
        """Do nothing, because `train` saves the resolved config after it locks `work_dir`."""

    def _save_config(self) -> None:
        settings = {key: value for key, value in self.cfg.to_dict().items() if key != "work_dir"}
        # mmengine expands this template on reading, so a copied run uses its own directory.
        text = escape_templates(settings).pretty_text + 'work_dir = """{{ fileDirname }}/"""\n'
        path = Path(self.work_dir, f"{Path(self.cfg.filename or 'config').stem}.py")
        OutputWriter("train").write_default_file(path, text.encode())

    # Checkpoints

    def _read_checkpoint(self, name: str) -> Checkpoint:
        if self.checkpoint is None or self.checkpoint.name != name:
            self.checkpoint = Checkpoint.from_file(name)
        return self.checkpoint

    def load_checkpoint(self, filename: str, *args: object, **kwargs: object) -> dict[str, Any]:
        if self.resolved is None:
            self._load_from = filename
        model, checkpoint = unwrap_model(self), self._read_checkpoint(filename)
        assert self.resolved is not None
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        self.logger.info(f"Loading {filename}")
        classes = self.resolved.classes
        if self._is_fine_tuning:
            load_fine_tuning_weights(model, get_detector_config(self.cfg), self.classes, checkpoint)
        elif classes and checkpoint.classes not in (None, classes):
            raise UserError(
                f"the classes of {filename} differ from this runner's. Create the runner with "
                "this checkpoint as load_from"
            )
        else:
            load_all_weights(model, checkpoint)
            set_score_threshold(self, checkpoint.score_threshold)
        for hook in self.hooks:
            if isinstance(hook, EMAHook) and not self._resume:  # It has the unconverted weights.
                hook.ema_model.module.load_state_dict(hook.src_model.state_dict())
        self.checkpoint, self._has_loaded = None, True
        return checkpoint.content

    def resume(self, filename: str, **kwargs: object) -> None:
        self._resume, self._load_from = True, filename
        if not isinstance(self.optim_wrapper, dict):  # Otherwise `train` calls this again.
            checkpoint = self._read_checkpoint(filename)
            self.load_checkpoint(filename)
            restore_training_state(self, checkpoint)

    @property
    def classes(self) -> list[str]:
        if self.resolved and self.resolved.classes:
            return self.resolved.classes
        metainfo = self.train_dataloader.dataset.metainfo
        return list((metainfo[0] if isinstance(metainfo, list) else metainfo).get("classes", ()))

    def save_checkpoint(
        self, out_dir: str, filename: str, *args: object, meta: dict | None = None, **kwargs: object
    ) -> None:
        if not is_main_process():
            return
        if not all(parameter.isfinite().all() for parameter in unwrap_model(self).parameters()):
            raise create_divergence_error(self, "some weights are not finite")
        release_freed_memory()  # mmengine serializes the complete file in memory.
        assert self.resolved is not None
        settings, threshold = self.resolved.settings, get_score_threshold(self)
        record, paths = redact_paths(create_record(self.cfg, self.classes, settings, threshold))
        meta = dict(meta or {}, mmdeform=record)
        if not isinstance(get_file_backend(out_dir), LocalBackend):  # Object stores are atomic.
            return super().save_checkpoint(out_dir, filename, *args, meta=meta, **kwargs)
        write_path_map(Path(out_dir), paths)
        with OutputWriter("train").stage_file(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(out_dir, temporary_path.name, *args, meta=meta, **kwargs)
