"""The config resolver, which the runner, `Predictor` and `check` all call."""

import dataclasses
import enum
import math
from pathlib import Path

import numpy as np
from mmengine.config import Config

from ..checkpoints import Checkpoint
from ..checkpoints.config_compatibility import require_compatible_model
from ..checkpoints.metadata import ResolvedSettings
from ..config.image_size import get_prediction_scale, set_image_size
from ..config.overrides import Overrides
from ..config.task import set_class_count
from ..config.traversal import (
    LOADERS,
    find_config_node,
    find_mmdeform_datasets,
    flatten_config,
    get_detector_config,
    walk_config_nodes,
)
from ..datasets.box_split import BoxSplit
from ..datasets.classes import is_same_class_set
from ..datasets.reading import SplitReader
from ..datasets.split import sample_evenly
from ..datasets.validation import collect_data_warnings, collect_leakage_warnings
from ..errors import UserError
from . import auto_config, dataset_options
from .classes import get_dataset_classes, set_classes
from .splits import SplitOpener, Splits

_ANCHOR_SCALES_KEY = "rpn_head.anchor_generator.scales"
_SAMPLED_IMAGE_COUNT = 200


class Stage(enum.Enum):
    """The operation for which a config is resolved."""

    TRAIN = enum.auto()
    RESUME = enum.auto()
    VAL = enum.auto()
    TEST = enum.auto()
    PREDICT = enum.auto()
    CHECK = enum.auto()

    @property
    def is_training(self) -> bool:
        return self in (Stage.TRAIN, Stage.RESUME)

    def get_loaders(self, cfg: Config) -> list[str]:
        """Return the loaders of `cfg` that a runner uses in this stage."""
        loaders = ["train", "val"] if self.is_training else [self.name.lower()]
        if not cfg.get(LOADERS[loaders[0]]):
            raise UserError(f"{cfg.filename or 'the config'} has no {LOADERS[loaders[0]]}")
        return [loader for loader in loaders if cfg.get(LOADERS[loader])]


@dataclasses.dataclass
class ResolvedConfig:
    """A resolved config, which needs no flags to reproduce a run, and its splits and classes."""

    config: Config
    splits: Splits = dataclasses.field(default_factory=dict)
    classes: list[str] = dataclasses.field(default_factory=list)  # Empty for fixed-class datasets.
    settings: ResolvedSettings = dataclasses.field(default_factory=ResolvedSettings)
    reader: SplitReader = dataclasses.field(default_factory=SplitReader)  # Caches `splits`.
    messages: list[str] = dataclasses.field(default_factory=list)  # For the caller to log.
    warnings: list[str] = dataclasses.field(default_factory=list)
    read_errors: dict[str, str] = dataclasses.field(default_factory=dict)  # By loader, in CHECK.

    def get_box_splits(self, *loaders: str) -> list[BoxSplit]:
        splits = (split for loader in loaders for split in self.splits.get(loader, ()))
        return [split for split in splits if isinstance(split, BoxSplit)]


def resolve_config(
    cfg: Config,
    stage: Stage,
    checkpoint: Checkpoint | None = None,
    overrides: Overrides | None = None,
    work_dir: Path = Path(),
    previous: ResolvedConfig | None = None,
) -> ResolvedConfig:
    """Write the values that depend on the datasets and on `checkpoint` into `cfg`, in place.

    `previous` is the result of an earlier stage of a runner whose model is already built. The
    splits of `stage` are added to `previous`, and `previous.classes` is kept.
    """
    resolved = previous or ResolvedConfig(cfg)
    resolver = _Resolver(resolved, stage, checkpoint, overrides or Overrides(), work_dir)
    if previous:
        resolver.resolve_next_stage()
    elif stage is Stage.PREDICT:
        resolver.resolve_prediction()
    elif stage is Stage.CHECK:
        resolver.resolve_check()
    else:
        resolver.resolve_run()
    return resolved


class _Resolver:
    def __init__(
        self,
        resolved: ResolvedConfig,
        stage: Stage,
        checkpoint: Checkpoint | None,
        overrides: Overrides,
        work_dir: Path,
    ) -> None:
        self.resolved, self.cfg, self.stage = resolved, resolved.config, stage
        self.checkpoint, self.overrides = checkpoint, overrides
        self.stored_config = checkpoint.config if checkpoint else None
        self.trained_classes = checkpoint.classes if checkpoint else None
        self.opener = SplitOpener(self.cfg, resolved.reader, work_dir, resolved.messages)

    def resolve_run(self) -> None:
        self._inherit_checkpoint_settings()
        splits = self.resolved.splits = self.opener.open_loaders(self.stage.get_loaders(self.cfg))
        self._resolve_image_size()
        if self.stage is Stage.TRAIN and self.checkpoint is None:
            self._resolve_anchors()  # Must run before `_resolve_datasets` edits `ann_file`.
        self._resolve_datasets(splits, self.trained_classes, self.stage is not Stage.TRAIN)
        self._resolve_limits()
        self._resolve_training()

    def resolve_next_stage(self) -> None:
        # The earlier stage may have treated the checkpoint as initial weights for fine-tuning.
        if self.checkpoint and not self.stage.is_training:
            self._inherit_checkpoint_settings()
            if self.resolved.settings.image_size and "override_size" not in self.overrides:
                set_image_size(self.cfg, self.resolved.settings.image_size)
        splits = self.opener.open_loaders(self.stage.get_loaders(self.cfg))
        self.resolved.splits.update(splits)
        self._resolve_datasets(splits, self.resolved.classes, keep_classes=True)
        self._resolve_training()

    def resolve_prediction(self) -> None:
        self._inherit_checkpoint_settings()
        self._resolve_image_size()
        self.resolved.classes = self.trained_classes or []
        class_counts = [
            [(node.get("num_classes"), node.get("num_things_classes")) for node in nodes]
            for nodes in map(
                walk_config_nodes, (self.cfg.model, (self.stored_config or {}).get("model"))
            )
        ]
        if class_counts[0] != class_counts[1]:
            set_class_count(self.cfg.model, len(self.resolved.classes))
        self._resolve_limits()

    def resolve_check(self) -> None:
        self.resolved.splits = self.opener.open_readable_loaders(self.resolved.read_errors)
        self._resolve_image_size()
        self._resolve_anchors()
        self.resolved.classes = get_dataset_classes(self.cfg, self.resolved.splits)
        self._collect_warnings(self.resolved.splits)

    def _add_message(self, message: str | None) -> None:
        if message:
            self.resolved.messages.append(message)

    def _inherit_checkpoint_settings(self) -> None:
        """Copy the resolved settings and the dataset options from `self.checkpoint`."""
        if self.checkpoint is None or self.stored_config is None:
            return
        settings = self.checkpoint.settings
        self._apply_model_changes(settings.model_changes)
        if self.stage is Stage.TRAIN:  # Fine-tuning may change the model and the image type.
            self.resolved.settings = ResolvedSettings(model_changes=settings.model_changes)
            keys = ["holdout_share"]
        else:
            require_compatible_model(self.cfg, self.checkpoint, self.overrides)
            self.resolved.settings = dataclasses.replace(settings)
            keys = [*dataset_options.SHARED_KEYS, "exif"]
        datasets, sources = map(find_mmdeform_datasets, (self.cfg, self.stored_config))
        dataset_options.inherit_reading_options(datasets, sources, keys)

    def _apply_model_changes(self, changes: list[list]) -> None:
        """Apply each (key, default value, trained value) entry of `changes` to the model config.

        A key is changed only if it has the default value and the user did not override it.
        """
        model, applied = get_detector_config(self.cfg), []
        configured = flatten_config(model)
        for key, default, trained in changes:
            if configured.get(key) == default and f"model.{key}" not in self.overrides:
                path, _, name = key.rpartition(".")
                node = find_config_node(model, path)
                node.pop(name, None)
                if trained is not None:
                    node[name] = trained
                applied.append(f"model.{key}={trained}")
        if applied:
            self._add_message(f"Values from the checkpoint: {', '.join(applied)}.")

    def _resolve_image_size(self) -> None:
        settings, scale = self.resolved.settings, get_prediction_scale(self.cfg)
        size, reason = self.cfg.pop("override_size", None), None
        if size is None and not self.overrides.has_pipeline_scale:
            if self.stage in (Stage.TRAIN, Stage.CHECK):
                train_splits = self.resolved.get_box_splits("train")
                size = auto_config.compute_image_size(self.cfg, train_splits)
                reason = "to match the object sizes"
            elif scale == settings.configured_scale:
                size, reason = settings.image_size, "as in training"
        if size is not None:
            set_image_size(self.cfg, size)
            settings.image_size, settings.configured_scale = size, scale
            if reason:
                self._add_message(f"Images are resized to {size} pixels, {reason}. See --size.")
        elif scale != [settings.image_size] * 2:  # A saved config already has the resolved size.
            settings.image_size = settings.configured_scale = None

    def _resolve_anchors(self) -> None:
        if f"model.{_ANCHOR_SCALES_KEY}" in self.overrides:
            return
        train_splits = self.resolved.get_box_splits("train")
        if scales := auto_config.compute_anchor_scales(self.cfg, train_splits):
            generator = self.cfg.model.rpn_head.anchor_generator
            change = [_ANCHOR_SCALES_KEY, list(generator.scales), scales]
            self.resolved.settings.model_changes.append(change)
            generator.scales = scales
            self._add_message(f"To cover the small objects, the anchor scales are {scales}.")

    def _resolve_limits(self) -> None:
        settings, fixed_values = self.resolved.settings, dict(self.overrides.options)
        counts = [split.get_max_box_count() for split in self.resolved.get_box_splits(*LOADERS)]
        if max(counts, default=0) > settings.max_objects:
            settings.max_objects = max(counts)
        elif self.stored_config:
            # A limit that training used is sufficient, or was set by the user.
            stored = flatten_config(self.stored_config.model, "model")
            configured = flatten_config(get_detector_config(self.cfg), "model")
            fixed_values |= {
                key: value for key, value in stored.items() if configured.get(key) == value
            }
        fixed_keys = Overrides(fixed_values)
        self._add_message(
            auto_config.increase_detection_limits(self.cfg.model, settings.max_objects, fixed_keys)
        )

    def _resolve_datasets(
        self, splits: Splits, trained_classes: list[str] | None, keep_classes: bool
    ) -> None:
        """Validate `splits`, and write their reading options and classes into the config.

        `trained_classes` is used if `keep_classes` is True or the dataset has the same class set.
        """
        dataset_options.require_valid_splits(self.cfg, splits)
        dataset_options.store_reading_options(self.cfg, splits)
        if self.stage is Stage.TRAIN:
            self._add_message(dataset_options.store_intensity_range(self.cfg, splits["train"]))
        for loader, loader_splits in splits.items():
            for dataset, split in zip(find_mmdeform_datasets(self.cfg, loader), loader_splits):
                self.resolved.reader.cache_split(dataset, split)
        classes = get_dataset_classes(self.cfg, splits)
        if trained_classes and (keep_classes or is_same_class_set(trained_classes, classes)):
            classes = trained_classes
        if classes:
            set_classes(self.cfg, classes, splits)
        self.resolved.classes = classes
        self._collect_warnings(splits)

    def _collect_warnings(self, splits: Splits) -> None:
        open_datasets = self.opener.open_existing_datasets
        evaluated = [*splits.get("val", ()), *splits.get("test", ())]
        if splits.get("train"):
            evaluated += open_datasets(find_mmdeform_datasets(self.cfg, "test"))
            evaluated = list(dict.fromkeys(evaluated))
            warnings = collect_data_warnings(splits["train"], evaluated, self.resolved.classes)
        elif evaluated and self.cfg.get("test_split") != "train":
            train_splits = open_datasets(find_mmdeform_datasets(self.stored_config or {}, "train"))
            train_splits = train_splits or open_datasets(find_mmdeform_datasets(self.cfg, "train"))
            warnings = collect_leakage_warnings(train_splits, evaluated)
        else:
            return
        self.resolved.warnings += warnings

    def _resolve_training(self) -> None:
        if not self.stage.is_training:
            return
        cfg, settings = self.cfg, self.resolved.settings
        settings.options = {**settings.options, **self.overrides.options}
        if self.stage is Stage.RESUME:  # The saved config must start a new run, not resume.
            stored = self.stored_config or {}
            cfg.resume, cfg.load_from = (
                False,
                None if stored.get("resume") else stored.get("load_from"),
            )
        else:
            image_count = sum(len(split.entries) for split in self.resolved.splits["train"])
            if "train_cfg.max_epochs" not in self.overrides:
                settings.repeat_count = auto_config.compute_repeat_count(cfg, image_count)
            settings.downscale_factor = self._compute_downscale_factor()
            splits = self.resolved.get_box_splits("train")
            self._add_message(auto_config.add_side_by_side(cfg, splits))
            self._add_message(auto_config.exclude_ignore_regions(cfg.model, splits, self.overrides))
            self._add_message(auto_config.replace_sgd_by_adamw(cfg, image_count))
            self._add_message(auto_config.reduce_backbone_lr(cfg, len(self.resolved.classes)))
        dataset, repeat_count = cfg.train_dataloader.dataset, settings.repeat_count
        if repeat_count > 1 and dataset.get("times") != repeat_count:
            cfg.train_dataloader.dataset = dict(
                type="RepeatDataset", times=repeat_count, dataset=dataset
            )
            self._add_message(
                f"The training set is small, so each epoch has {repeat_count} passes."
            )
        cfg.pop("fit_to_data", None)
        if (lr := cfg.pop("override_lr", None)) is not None:
            if not isinstance(lr, (int, float)) or not 0 <= lr < math.inf:
                raise UserError(f"--lr must be a finite number of at least 0, got {lr!r}")
            cfg.optim_wrapper.optimizer.lr = lr

    def _compute_downscale_factor(self) -> float:
        sizes = [
            max(split.get_image_size(image))
            for split in self.resolved.splits["train"]
            for image in sample_evenly(split.images, _SAMPLED_IMAGE_COUNT)
        ]
        scale = get_prediction_scale(self.cfg)
        return float(np.percentile(sizes, 90) / scale[0]) if sizes and scale else 1
