"""The rules that a config's `fit_to_data` enables, and the limits on detections.

The small detectors enable `image_size`, `repeats` and `side_by_side`, and the small R-FCN also
enables `backbone_lr`. The full-size detectors enable `anchors`, `optimizer` and `side_by_side`. A
rule changes only a setting that still has its built-in default value.
"""

import math
from collections.abc import Sequence

import numpy as np
from mmengine.config import Config
from mmengine.dist import get_world_size

from ..config.image_size import get_prediction_scale
from ..config.overrides import Overrides
from ..config.traversal import (
    ConfigNode,
    find_config_node,
    find_mmdeform_datasets,
    flatten_config,
    get_dataset_configs,
    get_type_name,
    walk_config_nodes,
)
from ..datasets.box_split import BoxSplit
from ..evaluation.detections import get_max_detections

SMALL_DATASET_IMAGES = 5000  # A training set with fewer images is small.
_SMALL_OBJECT_PERCENTILE = 5
_MIN_SINGLE_OBJECT_FRACTION = 0.7
_IGNORING_ASSIGNERS = "ApproxMaxIoUAssigner", "ATSSAssigner", "MaxIoUAssigner"

# The recipe of the small detectors.
_DEFAULT_SCALE, _DEFAULT_EPOCHS = [384, 384], 9
_MIN_OBJECT_PIXELS = 24
_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 256, 640
_BACKBONE_STRIDE = 32
_MIN_IMAGES_PER_EPOCH, _MAX_REPEAT_COUNT = 420, 4
_BACKBONE_LR_MULTIPLIER, _MANY_CLASSES = 0.25, 20

# The recipe of the full-size detectors. Each pair has the defaults for COCO and for VOC.
_DEFAULT_ANCHOR_SCALES = [4, 8, 16, 32], [8, 16, 32]
_DEFAULT_OPTIMIZERS = [
    dict(type="SGD", lr=5e-4, momentum=0.9, weight_decay=5e-4 / gpu_count) for gpu_count in (8, 4)
]
_PUBLISHED_ANNOTATIONS = (
    "annotations/instances_train2017.json",
    ["VOC2007/ImageSets/Main/trainval.txt", "VOC2012/ImageSets/Main/trainval.txt"],
)
_DEFAULT_MILESTONES = [2 / 3], [9.66 / 14]
# SGD needs thousands of steps to move the offsets, and a small dataset gives hundreds.
_ADAMW = dict(type="AdamW", lr=5e-5, betas=(0.9, 0.97), weight_decay=0.05, fused=True)
_ADAMW_LR_MULTIPLIERS = {
    "neck": 3.0,
    "rpn_head": 2.0,
    "roi_head": 3.0,
    "_pool.conv_offset": 0.5,
    "offset_fc": 0.04,
}


def _is_rule_enabled(cfg: Config, rule: str) -> bool:
    return bool(find_config_node(cfg, "fit_to_data").get(rule))


def _measure_objects(splits: Sequence[BoxSplit]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the square root of each box's area in `splits`, and the size of its image.

    The three arrays are (box sizes, longer image sides, shorter image sides).
    """
    sizes = np.concatenate([np.zeros((0, 4)), *(split.get_box_sizes() for split in splits)])
    return np.sqrt(sizes[:, :2].prod(1)), sizes[:, 2:].max(1), sizes[:, 2:].min(1)


def compute_image_size(cfg: Config, splits: Sequence[BoxSplit]) -> int | None:
    """Return the smallest image size at which the small objects in `splits` are detectable.

    Return None if the `image_size` rule does not apply to `cfg`.
    """
    if not _is_rule_enabled(cfg, "image_size") or get_prediction_scale(cfg) != _DEFAULT_SCALE:
        return None
    object_sizes, image_sizes, _ = _measure_objects(splits)
    if not len(object_sizes):
        return None
    relative_size = np.percentile(object_sizes / image_sizes, _SMALL_OBJECT_PERCENTILE)
    min_size = min(_MIN_IMAGE_SIZE, np.median(image_sizes))
    size = np.clip(_MIN_OBJECT_PIXELS / relative_size, min_size, _MAX_IMAGE_SIZE)
    return _BACKBONE_STRIDE * math.ceil(size / _BACKBONE_STRIDE)


def compute_anchor_scales(cfg: Config, splits: Sequence[BoxSplit]) -> list[int] | None:
    """Return the anchor scales of `cfg`, extended to cover the small objects in `splits`.

    Return None if the `anchors` rule does not apply or adds no scale.
    """
    generator = find_config_node(cfg, "model.rpn_head.anchor_generator")
    scales, image_scale = list(generator.get("scales") or ()), get_prediction_scale(cfg)
    if (
        not _is_rule_enabled(cfg, "anchors")
        or scales not in _DEFAULT_ANCHOR_SCALES
        or not image_scale
    ):
        return None
    if _is_published_recipe(cfg, splits):
        return None
    object_sizes, max_sizes, min_sizes = _measure_objects(splits)
    if not len(object_sizes):
        return None
    resize_factors = np.minimum(image_scale[0] / max_sizes, image_scale[1] / min_sizes)
    object_size = np.percentile(object_sizes * resize_factors, _SMALL_OBJECT_PERCENTILE)
    # An anchor with twice a box's area has IoU 0.5 with it. A scale below 1 would leave gaps.
    while scales[0] * min(generator["strides"]) > math.sqrt(2) * object_size and scales[0] > 1:
        scales.insert(0, scales[0] // 2)
    return scales if len(scales) > len(generator["scales"]) else None


def _is_published_recipe(cfg: Config, splits: Sequence[BoxSplit]) -> bool:
    """Return whether `cfg` trains on its default COCO or VOC annotation files.

    `--data` sets absolute paths, which never equal the default paths.
    """
    datasets = get_dataset_configs(cfg, "train")
    has_default_files = all(each.get("ann_file") in _PUBLISHED_ANNOTATIONS for each in datasets)
    # A small dataset may have been saved under COCO's file names.
    return has_default_files and sum(len(each.entries) for each in splits) >= SMALL_DATASET_IMAGES


def compute_repeat_count(cfg: Config, image_count: int) -> int:
    """Return the number of passes over a training set of `image_count` images per epoch."""
    has_default_length = find_config_node(cfg, "train_cfg").get("max_epochs") == _DEFAULT_EPOCHS
    if not _is_rule_enabled(cfg, "repeats") or not has_default_length or not image_count:
        return 1
    return min(math.ceil(_MIN_IMAGES_PER_EPOCH / image_count), _MAX_REPEAT_COUNT)


def add_side_by_side(cfg: Config, splits: Sequence[BoxSplit]) -> str | None:
    """Add `SideBySide` to the training pipeline of `cfg` if most images have one object.

    Return a log message, or None if `cfg` is unchanged.
    """
    counts = [len(image.boxes) for split in splits for image in split.images if image.boxes]
    if not _is_rule_enabled(cfg, "side_by_side") or not counts:
        return None
    if counts.count(1) < _MIN_SINGLE_OBJECT_FRACTION * len(counts):
        return None
    message = None
    for dataset in find_mmdeform_datasets(cfg, "train"):
        pipeline = dataset["pipeline"]
        names = list(map(get_type_name, pipeline))
        has_default_start = names[:3] == ["LoadImageFromFile", "LoadAnnotations", "Resize"]
        if has_default_start and "SideBySide" not in names:
            dataset["pipeline"] = [*pipeline[:3], dict(type="SideBySide"), *pipeline[3:]]
            message = "Most images have one object, so the SideBySide transform is added."
    return message


def reduce_backbone_lr(cfg: Config, class_count: int) -> str | None:
    """Reduce the backbone's relative learning rate in `cfg` if `class_count` is large.

    The head then learns slowly, and the default rate degrades the ImageNet features in the
    meantime. Return a log message, or None if `cfg` is unchanged.
    """
    if not _is_rule_enabled(cfg, "backbone_lr") or class_count < _MANY_CLASSES:
        return None
    paramwise_cfg = find_config_node(cfg, "optim_wrapper.paramwise_cfg")
    custom_keys = paramwise_cfg.get("custom_keys", {})
    if not custom_keys or any("backbone" in key or "layer" in key for key in custom_keys):
        return None
    if not find_config_node(cfg, "model.backbone.init_cfg").get("checkpoint"):
        return None
    custom_keys["backbone"] = dict(lr_mult=_BACKBONE_LR_MULTIPLIER)
    # Restore the rate of the backbone's offsets, unless that would increase the rate of others.
    other_parts = {name: part for name, part in cfg.model.items() if name != "backbone"}
    if "Deformable" not in map(get_type_name, walk_config_nodes(other_parts)):
        _replace_default(paramwise_cfg, "dcn_offset_lr_mult", 1.0, 1 / _BACKBONE_LR_MULTIPLIER)
    return (
        f"With {class_count} classes, the backbone's learning rate is multiplied by "
        f"{_BACKBONE_LR_MULTIPLIER}. To keep the full rate, set fit_to_data.backbone_lr=None."
    )


def replace_sgd_by_adamw(cfg: Config, image_count: int) -> str | None:
    """Replace the default SGD settings of `cfg` by AdamW settings on a small dataset.

    A dataset is small if `image_count` is below `SMALL_DATASET_IMAGES`. Return a log message, or
    None if `cfg` is unchanged.
    """
    if not _is_rule_enabled(cfg, "optimizer") or not 0 < image_count < SMALL_DATASET_IMAGES:
        return None
    if cfg.optim_wrapper.optimizer not in _DEFAULT_OPTIMIZERS:
        return None
    cfg.optim_wrapper.optimizer = dict(_ADAMW)
    paramwise_cfg = find_config_node(cfg, "optim_wrapper.paramwise_cfg")
    _replace_default(paramwise_cfg, "dcn_offset_lr_mult", 1.0, 2.0)
    custom_keys = paramwise_cfg.setdefault("custom_keys", {})
    if custom_keys.get("offset_fc") == dict(lr_mult=0.01):  # SGD's default.
        del custom_keys["offset_fc"]
    for name, multiplier in _ADAMW_LR_MULTIPLIERS.items():
        custom_keys.setdefault(name, dict(lr_mult=multiplier))
    _replace_default(find_config_node(cfg, "model.roi_head.bbox_head.loss_bbox"), "beta", 1.0, 0.1)
    if flatten_config(cfg.get("param_scheduler")).get("1.milestones") in _DEFAULT_MILESTONES:
        warmup, _, *others = cfg.param_scheduler
        cfg.param_scheduler = [warmup, dict(type="CosineAnnealingLR", by_epoch=False), *others]
    scaling = find_config_node(cfg, "auto_scale_lr")
    if scaling.get("enable") and cfg.get("override_lr") is None:
        # Adam's learning rate scales with the square root of the batch size, not linearly.
        batch_size = get_world_size() * cfg.train_dataloader.batch_size
        cfg.optim_wrapper.optimizer.lr *= math.sqrt(batch_size / scaling["base_batch_size"])
        scaling.update(enable=False, base_batch_size=batch_size)
    return (
        f"With fewer than {SMALL_DATASET_IMAGES:,} training images, the optimizer is AdamW. "
        "To keep SGD, set fit_to_data.optimizer=None."
    )


def _replace_default(node: ConfigNode, key: str, default: float, replacement: float) -> None:
    if node.get(key) == default:
        node[key] = replacement


def exclude_ignore_regions(
    model: ConfigNode, splits: Sequence[BoxSplit], overrides: Overrides
) -> str | None:
    """Set `ignore_iof_thr` in the assigners of `model` if `splits` contain ignore regions.

    Otherwise, ignore regions would be trained as background. Return a log message, or None if
    `model` is unchanged.
    """
    if not any(image.ignore_regions for split in splits for image in split.images):
        return None
    train_cfg = find_config_node(model, "train_cfg")
    if any(key.endswith(".ignore_iof_thr") for key in flatten_config(dict(overrides.options))):
        return None
    assigners = [
        node
        for node in walk_config_nodes(train_cfg)
        if get_type_name(node) in _IGNORING_ASSIGNERS and node.get("ignore_iof_thr", -1) < 0
    ]
    for assigner in assigners:
        assigner["ignore_iof_thr"] = 0.5
    return "For the ignore regions, the assigners have ignore_iof_thr=0.5." if assigners else None


def increase_detection_limits(
    model: ConfigNode, max_objects: int, fixed_keys: Overrides
) -> str | None:
    """Increase the proposal and detection limits of `model` for `max_objects` objects per image.

    The limits in `fixed_keys` are kept. Return a log message, or None if `model` is unchanged.
    """
    detection_count = max_objects if max_objects <= 100 else get_max_detections(max_objects)
    min_limits = {"tta_cfg.max_per_img": detection_count}
    # A DETR's limit is its number of queries, which its weights determine.
    if not any("num_queries" in node for node in walk_config_nodes(model)):
        min_limits |= {
            "train_cfg.rpn_proposal.max_per_img": 3 * max_objects,
            "train_cfg.rpn_proposal.nms_pre": 6 * max_objects,
            "test_cfg.rpn.max_per_img": 3 * max_objects,
            "test_cfg.rpn.nms_pre": 6 * max_objects,
            "test_cfg.rcnn.max_per_img": detection_count,
            "test_cfg.max_per_img": detection_count,
            "test_cfg.nms_pre": 6 * max_objects,
        }
    changes = []
    for key, min_limit in min_limits.items():
        path, _, name = key.rpartition(".")
        node = find_config_node(model, path) or find_config_node(model, f"module.{path}")
        if 0 < node.get(name, 0) < min_limit and f"model.{key}" not in fixed_keys:
            node[name] = min_limit
            changes.append(f"{key}={min_limit}")
    return f"For up to {max_objects} objects per image: {', '.join(changes)}." if changes else None
