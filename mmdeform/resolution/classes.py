"""Set the same list of classes in the model and in every dataset of a config."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.fileio import list_from_file

from ..config.task import Task, set_class_count
from ..config.traversal import (
    LOADERS,
    MMDEFORM_DATASETS,
    ConfigNode,
    get_annotation_paths,
    get_dataset_configs,
    get_detector_config,
    get_type_name,
)
from ..datasets.box_split import BoxSplit
from ..datasets.classes import add_background_class, deduplicate_classes
from ..datasets.listing import format_truncated_list
from ..errors import DataError
from .splits import Splits

# These datasets accept any list of classes. Others, such as LVIS, have fixed classes.
_CONFIGURABLE_MMDET_DATASETS = "CocoDataset", "VOCDataset", "XMLDataset"


def get_dataset_classes(cfg: Config, splits: Splits) -> list[str]:
    """Return the class names from a dataset's `metainfo` in `cfg`, or otherwise from `splits`.

    The list is empty for a dataset type with fixed classes, such as LVIS.
    """
    opened = [split for loader_splits in splits.values() for split in loader_splits]
    loaders = list(splits) if opened else [*splits, *LOADERS]
    datasets = [dataset for loader in loaders for dataset in get_dataset_configs(cfg, loader)]
    for dataset in datasets:
        if classes := (dataset.get("metainfo") or {}).get("classes"):
            return list_from_file(classes) if isinstance(classes, str) else list(classes)
    if datasets and get_type_name(datasets[0]) not in MMDEFORM_DATASETS:
        return _get_mmdet_classes(datasets[0])
    case_sensitive_keys = set().union(*(split.case_sensitive_keys for split in opened))
    names = (name for split in opened for name in split.class_names)
    classes = deduplicate_classes(names, case_sensitive_keys)
    is_segmentor = not Task.from_model_config(get_detector_config(cfg)).boxes
    if classes and is_segmentor and isinstance(opened[0], BoxSplit):
        return list(add_background_class(classes))
    return classes


def set_classes(cfg: Config, classes: Sequence[str], splits: Splits) -> None:
    """Write `classes` into every configurable dataset of `cfg`, and their count into the model."""
    for loader in LOADERS:
        for dataset in get_dataset_configs(cfg, loader):
            type_name = get_type_name(dataset)
            if type_name not in (*MMDEFORM_DATASETS, *_CONFIGURABLE_MMDET_DATASETS):
                continue
            if _get_mmdet_classes(dataset) != list(classes):
                dataset["metainfo"] = dict(dataset.get("metainfo") or {}, classes=tuple(classes))
            if loader in splits:
                set_class_count(get_detector_config(cfg), len(classes))
            if loader in splits and type_name == "CocoDataset":
                for path in filter(os.path.isfile, get_annotation_paths(dataset)):
                    _require_category_order(Path(path), classes)


def _get_mmdet_classes(dataset: ConfigNode) -> list[str]:
    if get_type_name(dataset) not in _CONFIGURABLE_MMDET_DATASETS:
        return []
    metainfo = {**DATASETS.get(get_type_name(dataset)).METAINFO, **(dataset.get("metainfo") or {})}
    return list(metainfo.get("classes") or ())


def _require_category_order(path: Path, classes: Sequence[str]) -> None:
    """Raise `DataError` unless the COCO file `path` lists its categories in `classes` order.

    mmdet's `CocoDataset` assigns labels in the order of the file.
    """
    names = [category["name"] for category in json.loads(path.read_bytes())["categories"]]
    used_names = [name for name in names if name in classes]
    if not used_names or used_names != list(classes[: len(used_names)]):
        raise DataError(
            f"the classes are {format_truncated_list(list(classes))}, but {path} lists "
            f"{format_truncated_list(names)}, so mmdet's CocoDataset would assign wrong labels. "
            'Pass --data, or set the dataset type to "DetectionDataset"'
        )
