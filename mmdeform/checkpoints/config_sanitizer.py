"""Validate the config stored in a checkpoint, so that building it runs only registered classes.

mmengine imports any dotted `type` or `_scope_`, and mmcv evaluates the NMS type as Python. Some
mmdet components evaluate an argument, or load the file or URL in an argument.
"""

import copy
import os
import re
from collections.abc import Sequence

import mmcv.ops
from mmengine.config import Config
from mmengine.registry import Registry

from ..config.components import ALL_REGISTRIES, MODEL_REGISTRIES, find_components
from ..config.traversal import (
    LOADERS,
    ConfigNode,
    get_prediction_pipeline,
    get_type_name,
    to_builtin_types,
)
from ..errors import UserError
from ..utils.paths import CONFIG_DIRECTORY
from .metadata import Checkpoint

# mmdet looks up these names in `mmcv.ops`, or evaluates them, instead of using a registry.
_OPERATORS = {"nms", "soft_nms", "RoIAlign", "RoIPool"}
_OPERATORS |= {name for name in dir(mmcv.ops) if "DeformRoIPool" in name}
_SCOPES = None, "mmdet", "mmcv", "mmengine"
# Other datasets and metrics may unpickle their `ann_file`.
_DATA_COMPONENTS = """DetectionDataset SegmentationDataset CocoDataset VOCDataset ConcatDataset
    RepeatDataset ClassBalancedDataset MultiImageMixDataset COCOScores VOCScores FCNMetric
    CocoMetric VOCMetric""".split()
_TYPE_KEYS = "type", "base_type", "resize_type", "constructor"
_LOCAL_PATH_KEYS = "ann_file", "class_file", "data_root", "img", "sub_data_root"
# Keys whose values are only matched against the names of layers, metrics or timm models.
_PATTERN_KEYS = "layer", "layers", "model_name", "no_offsets", "monitor", "save_best"
# Keys whose stored values are ignored: initializers read files, the class names come from the
# checkpoint's metadata, and the `outfile` keys name output files.
_EXCLUDED_KEYS = "init_cfg", "pretrained", "metainfo", "outfile", "outfile_prefix"


def create_prediction_config(checkpoint: Checkpoint) -> Config:
    """Return a config with the model and the image pipeline that `checkpoint` stores."""
    stored = _get_stored_config(checkpoint)
    dataloader = dict(dataset=dict(pipeline=get_prediction_pipeline(stored)))
    settings = dict(
        model=stored["model"], test_dataloader=dataloader, no_offsets=stored.get("no_offsets")
    )
    return Config(_Sanitizer(checkpoint.name, MODEL_REGISTRIES).sanitize_node(settings, {}))


def create_test_config(checkpoint: Checkpoint) -> Config:
    """Return the default runtime config, with the model, datasets and metrics of `checkpoint`."""
    stored = _get_stored_config(checkpoint)
    if not stored.get("test_dataloader"):
        raise UserError(f"the config in {checkpoint.name} has no test_dataloader; pass a config")
    settings = dict(
        {key: dict(dataset=stored[key]["dataset"]) for key in filter(stored.get, LOADERS.values())},
        model=stored["model"],
        no_offsets=stored.get("no_offsets"),
        test_evaluator=stored.get("test_evaluator") or stored.get("val_evaluator"),
    )
    settings = _Sanitizer(checkpoint.name, MODEL_REGISTRIES).sanitize_node(settings, {})
    dataloader = settings["test_dataloader"]
    dataloader["batch_size"] = int(stored["test_dataloader"].get("batch_size", 1))
    dataloader["sampler"] = dict(type="DefaultSampler", shuffle=False)
    if (worker_count := stored["test_dataloader"].get("num_workers")) is not None:
        dataloader["num_workers"] = min(int(worker_count), os.cpu_count() or 1)
    runtime = Config.fromfile(CONFIG_DIRECTORY / "_base_" / "default_runtime.py").to_dict()
    return Config(dict(runtime, **settings, test_cfg=dict(type="TestLoop")))


def sanitize_training_settings(
    stored: ConfigNode, trusted: ConfigNode, checkpoint_name: str
) -> ConfigNode:
    """Return a sanitized copy of `stored`. A value that is also in `trusted` is always accepted."""
    return _Sanitizer(checkpoint_name, ALL_REGISTRIES).sanitize_node(stored, trusted)


def _get_stored_config(checkpoint: Checkpoint) -> ConfigNode:
    if checkpoint.config is None:
        raise UserError(
            f"{checkpoint.name} was not written by mmdeform and stores no config. Pass its config "
            "file: as CONFIG to `test`, or with --config to other commands"
        )
    return copy.deepcopy(checkpoint.config)


class _Sanitizer:
    def __init__(self, checkpoint_name: str, registries: Sequence[Registry]) -> None:
        self.checkpoint_name, self.registries = checkpoint_name, registries

    def sanitize_node(self, node: ConfigNode, trusted: ConfigNode) -> ConfigNode:
        """Return a validated copy of `node`.

        Raise `UserError` for an unsafe key or value. The keys in `_EXCLUDED_KEYS` get their values
        from `trusted`, or are omitted.
        """
        is_other_reader = "ann_file" in node and get_type_name(node) not in _DATA_COMPONENTS
        if is_other_reader and any(node.get(k) != trusted.get(k) for k in ("type", "ann_file")):
            raise self._create_error("type", node.get("type"))
        for key in node.keys() - trusted.keys():  # mmengine writes keys to files without escaping.
            if not re.fullmatch(r"[\w.-]+", str(key)):
                raise self._create_error("key", key)
        sanitized = {
            key: self._sanitize_value(key, value, trusted.get(key))
            for key, value in node.items()
            if key not in _EXCLUDED_KEYS
        }
        return sanitized | {key: trusted[key] for key in _EXCLUDED_KEYS if key in trusted}

    def _sanitize_value(self, key: str, value: object, trusted: object) -> object:
        if value == to_builtin_types(trusted):
            return trusted
        if isinstance(value, dict) and key not in (*_TYPE_KEYS, "backend_args"):
            return self.sanitize_node(value, trusted if isinstance(trusted, dict) else {})
        if isinstance(value, (list, tuple)):
            candidates = trusted if isinstance(trusted, (list, tuple)) else ()
            items = [
                self._sanitize_value(key, item, _find_matching_item(item, candidates))
                for item in value
            ]
            return items if isinstance(value, list) else tuple(items)
        if not self._is_safe_value(key, value):
            raise self._create_error(key, value)
        return value

    def _is_safe_value(self, key: str, value: object) -> bool:
        if key == "_scope_":
            return value in _SCOPES
        if key in _TYPE_KEYS:
            name = value.removeprefix("mmdet.") if isinstance(value, str) else ""
            is_registered = any(find_components(name, self.registries))
            return is_registered or name in _OPERATORS or name in _DATA_COMPONENTS
        if key == "backend_args":
            return not value
        if isinstance(value, str) and key in _LOCAL_PATH_KEYS:
            return "://" not in value
        if isinstance(value, str):  # A single word cannot be code, a path or a URL.
            return key in _PATTERN_KEYS or re.fullmatch(r"[\w-]*", value) is not None
        return value is None or isinstance(value, (int, float))

    def _create_error(self, key: str, value: object) -> UserError:
        return UserError(
            f"the config in {self.checkpoint_name} has {key}={value!r}, which is neither an "
            "allowed registered name nor a single word. If you trust the checkpoint, pass a "
            "config file that has this value"
        )


def _find_matching_item(item: object, candidates: Sequence[object]) -> object:
    """Return the element of `candidates` that equals `item`.

    If no element is equal, return the first dict with the same `type` as `item`, or None.
    """
    matches = [candidate for candidate in candidates if to_builtin_types(candidate) == item]
    if isinstance(item, dict):
        matches += [
            c for c in candidates if isinstance(c, dict) and c.get("type") == item.get("type")
        ]
    return matches[0] if matches else None
