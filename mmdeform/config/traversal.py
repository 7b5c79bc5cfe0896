"""Traverse the nested nodes of a config."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from mmengine.config import Config

type ConfigNode = dict[str, Any]

# Config keys of the dataloaders, by loader name.
LOADERS = dict(train="train_dataloader", val="val_dataloader", test="test_dataloader")
MMDEFORM_DATASETS = "DetectionDataset", "SegmentationDataset"


def walk_config_nodes(node: object) -> Iterator[ConfigNode]:
    """Yield `node` if it is a dict, and every dict nested in it."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, (list, tuple)):
        for child in node:
            yield from walk_config_nodes(child)


def find_config_node(root: Config | ConfigNode, dotted_key: str) -> ConfigNode:
    """Return the dict at `dotted_key` in `root`, or a new empty dict if no dict is at that key."""
    node = root
    for name in filter(None, dotted_key.split(".")):
        node = node.get(name)
        if not isinstance(node, dict):
            return {}
    return node


def get_type_name(node: Mapping[str, object]) -> str:
    """Return the class name in `node["type"]`, which is a class or a string, without its scope."""
    node_type = node.get("type", "")
    return getattr(node_type, "__name__", str(node_type)).rpartition(".")[2]


def exclude_load_transforms(pipeline: list[ConfigNode]) -> list[ConfigNode]:
    """Return the transforms of `pipeline` whose type does not start with `Load`."""
    return [node for node in pipeline if not get_type_name(node).startswith("Load")]


def map_config_values(node: object, convert: Callable[[object], object]) -> Any:
    """Return a copy of `node` with `convert` applied to each leaf value."""
    if isinstance(node, dict):
        return {key: map_config_values(value, convert) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        items = [map_config_values(item, convert) for item in node]
        return items if isinstance(node, list) else tuple(items)
    return convert(node)


def flatten_config(node: object, prefix: str = "") -> ConfigNode:
    """Return the leaf values of `node`, keyed by dotted key with `prefix`.

    Tuples are converted to lists, so that a tuple and a list with the same items compare equal.
    """
    if isinstance(node, (list, tuple)) and any(walk_config_nodes(node)):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return {prefix: _convert_tuples_to_lists(node)}
    values = {}
    for key, child in node.items():
        values.update(flatten_config(child, f"{prefix}.{key}" if prefix else str(key)))
    return values


def _convert_tuples_to_lists(value: object) -> object:
    return list(map(_convert_tuples_to_lists, value)) if isinstance(value, (list, tuple)) else value


def normalize_value(value: object) -> object:
    """Return `value` as a built-in type if it is a path object or a NumPy scalar.

    Any other `value` is returned unchanged.
    """
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def to_builtin_types(node: object) -> Any:
    """Return a copy of `node` with only built-in types. Classes are replaced by their names."""

    def convert_value(value: object) -> object:
        value = normalize_value(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        return getattr(value, "__name__", str(value))

    return map_config_values(node, convert_value)


def _iterate_leaf_datasets(dataset: ConfigNode) -> Iterator[ConfigNode]:
    children = dataset.get("datasets") or ([dataset["dataset"]] if "dataset" in dataset else [])
    if not children:
        yield dataset
    for child in children:
        yield from _iterate_leaf_datasets(child)


def get_dataset_configs(cfg: Config | ConfigNode, loader: str) -> list[ConfigNode]:
    """Return the datasets of `loader` ("train", "val" or "test"), without their wrappers."""
    dataloader = cfg.get(LOADERS[loader])
    return list(_iterate_leaf_datasets(dataloader["dataset"])) if dataloader else []


def find_mmdeform_datasets(cfg: Config | ConfigNode, *loaders: str) -> list[ConfigNode]:
    """Return the configs of the mmdeform datasets of `loaders` (default: all dataloaders)."""
    return [
        dataset
        for loader in loaders or LOADERS
        for dataset in get_dataset_configs(cfg, loader)
        if get_type_name(dataset) in MMDEFORM_DATASETS
    ]


def get_annotation_paths(dataset: ConfigNode) -> list[str]:
    """Return each `ann_file` of `dataset`, joined to its `data_root`."""
    files = dataset.get("ann_file") or []
    root = dataset.get("data_root") or ""
    return [os.path.join(root, file) for file in ([files] if isinstance(files, str) else files)]


def get_prediction_pipeline(cfg: Config | ConfigNode) -> list[ConfigNode]:
    """Return the test pipeline of `cfg`, or the validation pipeline if there is no test dataset."""
    datasets = get_dataset_configs(cfg, "test") or get_dataset_configs(cfg, "val")
    return datasets[0].get("pipeline", []) if datasets else []


def get_detector_config(cfg: Config | ConfigNode) -> ConfigNode:
    """Return `cfg.model` without its test-time augmentation wrapper."""
    return cfg["model"].get("module") or cfg["model"]


def get_metric_configs(cfg: Config | ConfigNode, loader: str) -> list[ConfigNode]:
    """Return the metrics in the evaluator of `loader` ("val" or "test")."""
    evaluator = cfg.get(f"{loader}_evaluator") or []
    if isinstance(evaluator, dict):
        evaluator = evaluator.get("metrics", evaluator)
    return [evaluator] if isinstance(evaluator, dict) else list(evaluator)
