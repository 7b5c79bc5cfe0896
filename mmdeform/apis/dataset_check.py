"""Count the objects of a dataset, list its errors, and compare its boxes with the anchors."""

import copy
from typing import TypedDict

import numpy as np
from mmdet.registry import TASK_UTILS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from ..config import Task, read_config, walk_config_nodes
from ..config.loader import ConfigSource
from ..config.options import Options
from ..config.overrides import Overrides
from ..config.traversal import (
    LOADERS,
    find_mmdeform_datasets,
    get_prediction_pipeline,
    get_type_name,
)
from ..datasets.box_split import BoxSplit
from ..datasets.classes import map_names_to_labels
from ..datasets.listing import format_truncated_list
from ..datasets.mask_split import MaskSplit, infer_white_is_object
from ..datasets.split import DataRequirements, Split
from ..errors import DataError
from ..resolution.data_sources import attach_sources
from ..resolution.dataset_options import find_target_errors, get_data_requirements
from ..resolution.resolver import Stage, resolve_config
from .data_options import DataOptions

DEFAULT_CONFIG = "rfcn_dcn"


class AnchorCoverage(TypedDict):
    box_sizes: dict[str, float]  # The square root of the resized area, by percentile.
    anchor_sizes: list[float]
    poorly_covered: float  # The fraction of boxes whose best IoU with an anchor is below 0.5.


class SplitReport(TypedDict, total=False):
    """The JSON that `mmdeform check --json` prints for one split."""

    source: str
    labelled: bool
    images: int
    empty_images: int
    boxes: dict[str, int]
    pixels: dict[str, int]
    dropped: dict[str, int]
    anchors: AnchorCoverage | None
    problems: list[str]
    warnings: list[str]


def check_dataset(
    data: DataOptions,
    config: ConfigSource | None = None,
    size: int | None = None,
    decode: bool = True,
    cfg_options: Options | None = None,
) -> dict[str, SplitReport]:
    """Check `data` against the requirements of `config`, and return the reports by split name.

    If `config` is None, a dataset that has only segmentation masks is also valid.
    """
    cfg = _create_check_config(data, config or DEFAULT_CONFIG, cfg_options)
    if size is not None:
        cfg.override_size = size
    resolved = resolve_config(cfg, Stage.CHECK, overrides=Overrides(cfg_options or {}))
    requirements = get_data_requirements(cfg)
    if config is None:
        requirements = requirements._replace(boxes=False)
    splits = {name: opened[0] for name, opened in resolved.splits.items() if opened}
    reports: dict[str, SplitReport] = {}
    for name in LOADERS:
        if name in resolved.read_errors:
            reports[name] = SplitReport(problems=[resolved.read_errors[name]], warnings=[])
        elif name == "test" and name in splits and splits[name] is splits.get("val"):
            reports[name] = reports["val"]
        elif name in splits:
            reports[name] = _check_split(name, splits[name], cfg, requirements, decode)
    _add_pixel_counts(reports, splits, find_mmdeform_datasets(cfg)[0].get("white_is_object"))
    if "train" in splits:
        reports["train"]["warnings"] = resolved.warnings + _find_test_only_classes(splits)
    return reports


def _create_check_config(
    data: DataOptions, config: ConfigSource, options: Options | None
) -> Config:
    """Read `config`, and return a `Config` with one dataloader for each split of `data`."""
    cfg = read_config(config, options)
    sources = data.find_sources(prefer_masks=not Task.from_model_config(cfg.model).boxes)
    dataloader: dict = next(
        filter(None, map(cfg.get, reversed(LOADERS.values()))), dict(dataset={})
    )
    for name, key in LOADERS.items():
        cfg[key] = (cfg.get(key) or copy.deepcopy(dataloader)) if name in sources else None
    attach_sources(cfg, sources)
    data.set_image_options(cfg)
    return cfg


def _check_split(
    name: str, split: Split, cfg: Config, requirements: DataRequirements, decode: bool
) -> SplitReport:
    report = SplitReport(source=str(split), images=len(split.entries), problems=[], warnings=[])
    if name == "test" and not split.labelled:
        report["labelled"] = False
        return report
    report["problems"] = split.collect_errors(requirements, decode) or find_target_errors(
        name, [split]
    )
    if isinstance(split, BoxSplit):
        report["empty_images"] = sum(not image.boxes for image in split.images)
        report["boxes"], report["dropped"] = (
            split.count_boxes(),
            dict(split.count_dropped_objects()),
        )
        report["anchors"] = _compute_anchor_coverage(split.get_box_sizes(), cfg)
    return report


def _find_test_only_classes(splits: dict[str, Split]) -> list[str]:
    """Return a warning if the test split has boxes of a class that no other split defines."""
    test_split = splits.get("test")
    if not isinstance(test_split, BoxSplit):
        return []
    classes = [name for key, split in splits.items() if key != "test" for name in split.classes]
    names = [name for name, count in test_split.count_boxes().items() if count]
    unknown = [name for name, label in zip(names, map_names_to_labels(names, classes)) if label < 0]
    if not unknown:
        return []
    return [
        f"only the test split has the classes {format_truncated_list(unknown)}, so `test` will fail"
    ]


def _add_pixel_counts(
    reports: dict[str, SplitReport], splits: dict[str, Split], white_is_object: bool | None
) -> None:
    mask_splits = {k: s for k, s in splits.items() if isinstance(s, MaskSplit) and s.labelled}
    if mask_splits and white_is_object is None:
        try:
            white_is_object = infer_white_is_object(list(mask_splits.values()))
        except DataError as error:
            reports[next(iter(mask_splits))]["problems"].append(str(error))
    for name, split in mask_splits.items():
        reports[name]["pixels"] = split.count_pixels(bool(white_is_object))


def _compute_anchor_coverage(sizes: np.ndarray, cfg: Config) -> AnchorCoverage | None:
    """Compare the resized boxes with the anchors of `cfg`.

    Each row of `sizes` is (box width, box height, image width, image height). Return None if
    `sizes` is empty or the model has no anchors.
    """
    generators = [
        n["anchor_generator"] for n in walk_config_nodes(cfg.model) if "anchor_generator" in n
    ]
    if not generators or not len(sizes):
        return None
    box_sizes, image_sizes = sizes[:, :2], sizes[:, 2:]
    for transform in get_prediction_pipeline(cfg):
        if get_type_name(transform) == "Resize" and transform.get("keep_ratio"):
            factors = np.sort(transform["scale"]) / np.sort(image_sizes, 1)
            box_sizes = box_sizes * factors.min(1, keepdims=True)
        elif get_type_name(transform) == "Resize":
            box_sizes = box_sizes * transform["scale"] / image_sizes
    with DefaultScope.overwrite_default_scope("mmdet"):
        corners = np.concatenate([a.numpy() for a in TASK_UTILS.build(generators[0]).base_anchors])
    anchor_sizes, box_areas = corners[:, 2:] - corners[:, :2], box_sizes.prod(1)
    max_ious = np.zeros(len(box_sizes))
    for anchor_size in anchor_sizes:  # Assume aligned centers, which maximize the IoU.
        intersections = np.minimum(box_sizes, anchor_size).prod(1)
        max_ious = np.maximum(
            max_ious, intersections / (box_areas + anchor_size.prod() - intersections)
        )
    return AnchorCoverage(
        box_sizes={f"p{p}": float(np.percentile(box_areas, p) ** 0.5) for p in (5, 50, 95)},
        anchor_sizes=np.unique((anchor_sizes.prod(1) ** 0.5).round()).tolist(),
        poorly_covered=float((max_ious < 0.5).mean()),
    )
