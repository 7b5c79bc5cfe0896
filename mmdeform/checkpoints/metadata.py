"""Read and create the record that mmdeform adds to a checkpoint, in `meta["mmdeform"]`."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from torch import Tensor

from ..config.model_index import find_listed_classes
from ..config.options import Options
from ..config.traversal import ConfigNode, to_builtin_types
from ..errors import UserError
from .io import read_weights
from .local_paths import restore_paths
from .migration import FORMAT_VERSION, migrate_record


@dataclasses.dataclass
class ResolvedSettings:
    """Settings that were derived from flags or the dataset. The field names are checkpoint keys."""

    image_size: int | None = None
    configured_scale: list[int] | None = None  # The config's `scale`, which `image_size` replaced.
    # Each entry is [dotted key in `model`, value in the config file, value used in training].
    model_changes: list[list] = dataclasses.field(default_factory=list)
    max_objects: int = 0  # Per image.
    repeat_count: int = 1  # Passes over the training set per epoch.
    downscale_factor: float = 1  # The 90th percentile over the training images.
    is_bit_depth_assumed: bool = False  # `bit_depth` is set, but the images may have been 8-bit.
    options: Options = dataclasses.field(default_factory=dict)  # The run's --cfg-options.


def create_record(
    cfg: Config, classes: Sequence[str], settings: ResolvedSettings, score_threshold: float | None
) -> ConfigNode:
    """Return the value of `meta["mmdeform"]`, before its paths are redacted."""
    record = dict(classes=list(classes), config=cfg.to_dict(), choices=vars(settings))
    return to_builtin_types(
        dict(record, score_threshold=score_threshold, format_version=FORMAT_VERSION)
    )


def get_state_dict(content: dict) -> dict[str, Tensor]:
    """Return a copy of the state dict in `content`, without DDP's "module." key prefix."""
    stored = content.get("state_dict", content)
    items = stored.items() if isinstance(stored, dict) else ()
    state = OrderedDict(
        (str(key).removeprefix("module."), value) for key, value in items if value is not None
    )
    state._metadata = getattr(stored, "_metadata", None)  # type: ignore[attr-defined]
    return state


@dataclasses.dataclass
class Checkpoint:
    """A loaded checkpoint, migrated to the current format.

    `config` is None if mmdeform did not write the checkpoint.
    """

    name: str
    content: dict[str, Any]
    config: ConfigDict | None = None
    settings: ResolvedSettings = dataclasses.field(default_factory=ResolvedSettings)
    unrecorded_outputs: Sequence[str] = ()  # Output files that are not in the run's manifest.
    score_threshold: float | None = None  # The best-F1 threshold of the latest validation.

    @classmethod
    def from_file(cls, name: str) -> "Checkpoint":
        """Read the checkpoint `name` with `read_weights`, and migrate it to the current format."""
        content = read_weights(name)
        if not isinstance(content.get("meta", {}), dict):
            del content["meta"]
        meta = content.get("meta", {})
        meta.pop("config", None)  # mmengine would execute this text on resume.
        if meta.get("mmdeform") is None:
            content.setdefault("state_dict", get_state_dict(content))  # `EMAHook` requires the key.
            checkpoint = cls(name, content)
            if checkpoint.classes is None and (classes := find_listed_classes(name)):
                content["meta"] = dict(meta, dataset_meta=dict(classes=classes))
            return checkpoint
        try:
            record = restore_paths(meta["mmdeform"], Path(name).expanduser().parent)
            migrate_record(record, name)
            settings = ResolvedSettings(**record["choices"])
            config = ConfigDict(record["config"], model=dict(record["config"]["model"]))
            threshold = record.get("score_threshold")
            threshold = None if threshold is None else float(threshold)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'checkpoint {name} has an invalid meta["mmdeform"]: {error!r}'
            ) from error
        return cls(name, content, config, settings, record.get("unrecorded_outputs", ()), threshold)

    @property
    def classes(self) -> list[str] | None:
        meta = self.content.get("meta", {})
        dataset_meta = meta.get("dataset_meta") or meta
        if isinstance(dataset_meta, list):  # mmdet's ConcatDataset of different dataset types.
            dataset_meta = dataset_meta[0]
        if not isinstance(dataset_meta, dict):
            return None
        names = dataset_meta.get("classes") or dataset_meta.get("CLASSES")
        if isinstance(names, str):  # A one-element tuple that was written without its comma.
            return [names]
        return list(map(str, names)) if isinstance(names, (list, tuple)) else None
