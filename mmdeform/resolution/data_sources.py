"""Set the datasets and metrics of a config."""

import copy
from collections.abc import Mapping

from mmengine.config import Config

from ..config.task import Task
from ..config.traversal import (
    LOADERS,
    ConfigNode,
    get_annotation_paths,
    get_dataset_configs,
    get_detector_config,
    get_metric_configs,
    get_type_name,
)
from ..datasets.discovery import Source
from ..datasets.synthetic import DEMO

# Dataset options that do not depend on the location of the files.
_RETAINED_KEYS = """pipeline indices filter_cfg test_mode exif bit_depth intensity_range
    holdout_share merge_alike_classes drop_unlisted_classes white_is_object backend_args""".split()
_EVALUATION_KEYS = "pipeline", "indices", "drop_unlisted_classes"


def attach_sources(cfg: Config, sources: Mapping[str, Source]) -> None:
    """Configure the dataloaders of `cfg` to read `sources`, which is keyed by split name.

    If `sources` has no "test" split, the test dataloader reads the "val" split.
    """
    for loader in LOADERS:
        if source := sources.get(loader) or (sources.get("val") if loader == "test" else None):
            _replace_dataset(cfg, loader, source.to_config(), source.format.get_metrics())


def attach_demo_data(cfg: Config) -> None:
    """Configure the dataloaders of `cfg` to read the synthetic demo dataset."""
    for loader in LOADERS:
        _replace_dataset(cfg, loader, dict(type="DetectionDataset", ann_file=DEMO), [])


def _replace_dataset(
    cfg: Config, loader: str, location: ConfigNode, format_metrics: list[ConfigNode]
) -> None:
    if not cfg.get(LOADERS[loader]):
        return
    cfg[LOADERS[loader]] = copy.deepcopy(cfg[LOADERS[loader]])  # Two loaders may share one dict.
    previous = get_dataset_configs(cfg, loader)[0]
    retained = {key: previous[key] for key in _RETAINED_KEYS if previous.get(key) is not None}
    dataset = cfg[LOADERS[loader]].dataset
    while "dataset" in dataset:
        dataset = dataset.dataset
    dataset.clear()
    dataset.update(retained, **location)
    if loader == "train":
        return
    dataset.test_mode = True
    task, metrics = Task.from_model_config(get_detector_config(cfg)), []
    if task.boxes:
        iou_types = ["bbox", "segm"] if task.instance_masks else "bbox"
        metrics += [dict(type="COCOScores", metric=iou_types), *format_metrics]
    if task.pixel_labels:
        metrics.append(dict(type="FCNMetric"))
    cfg[f"{loader}_evaluator"] = metrics


def use_split_for_test(cfg: Config, loader: str) -> None:
    """Configure `cfg.test_dataloader` to read the files of `loader` ("train" or "val")."""
    previous = get_dataset_configs(cfg, "test")[0]
    retained = {key: previous[key] for key in _EVALUATION_KEYS if previous.get(key) is not None}
    datasets = [
        dict(dataset, test_mode=True, **retained)
        for dataset in copy.deepcopy(get_dataset_configs(cfg, loader))
    ]
    dataset = datasets[0] if len(datasets) == 1 else dict(type="ConcatDataset", datasets=datasets)
    cfg.test_dataloader = dict(cfg.test_dataloader, dataset=dataset)
    cfg.test_evaluator = copy.deepcopy(cfg.test_evaluator)
    for metric in get_metric_configs(cfg, "test"):
        if get_type_name(metric) == "CocoMetric":  # It reads the annotation file itself.
            metric["ann_file"] = get_annotation_paths(datasets[0])[0]
