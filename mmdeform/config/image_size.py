"""Get and set the size of resized images, for all three dataloaders."""

from collections.abc import Sequence

from mmengine.config import Config

from ..errors import UserError
from ..utils.validation import require_integer
from .traversal import (
    LOADERS,
    ConfigNode,
    find_config_node,
    get_detector_config,
    get_prediction_pipeline,
    get_type_name,
    walk_config_nodes,
)

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 8192
# Arguments of mmdet's transforms and batch augmentations that are in pixels.
_PIXEL_KEYS = "scale", "scales", "img_scale", "size", "crop_size", "border", "random_size_range"


def get_prediction_scale(cfg: Config | ConfigNode) -> list[int] | None:
    """Return the `scale` of the prediction pipeline's `Resize`, as [max size, min size]."""
    for transform in walk_config_nodes(get_prediction_pipeline(cfg)):
        if get_type_name(transform).endswith("Resize") and (scale := transform.get("scale")):
            sizes = scale if isinstance(scale, (list, tuple)) else [scale]
            return [max(sizes), min(sizes)]
    return None


def set_image_size(cfg: Config, size: int) -> None:
    """Set the longer side of resized test images in `cfg` to `size` pixels.

    The sizes in all other pipelines of `cfg` are scaled in proportion.
    """
    require_integer("--size", size, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
    scale = get_prediction_scale(cfg)
    if scale is None:
        raise UserError("--size requires a Resize transform with `scale` in the test pipeline")
    dataloaders = [cfg.get(key) for key in LOADERS.values()]
    pipelines = [
        *(node.get("pipeline") for node in walk_config_nodes(dataloaders)),
        *(cfg.get(key) for key in ("train_pipeline", "test_pipeline")),
        *(hook.get("switch_pipeline") for hook in cfg.get("custom_hooks") or ()),
        find_config_node(get_detector_config(cfg), "data_preprocessor").get("batch_augments"),
    ]
    unique_transforms = {id(transform): transform for transform in walk_config_nodes(pipelines)}
    for transform in unique_transforms.values():
        if str(transform.get("crop_type")).startswith("relative"):
            continue
        # With keep_ratio, the min size also becomes `size`, so only the max size applies.
        keeps_ratio = transform.get("keep_ratio") and get_type_name(transform).endswith("Resize")
        factors = size / scale[0], size / scale[1 if keeps_ratio else 0]
        for key in filter(transform.get, _PIXEL_KEYS):
            transform[key] = _scale_sizes(transform[key], *factors)


def _scale_sizes(sizes: float | Sequence, max_factor: float, min_factor: float) -> int | Sequence:
    if not isinstance(sizes, Sequence):
        return round(sizes * max_factor)
    if isinstance(sizes[0], Sequence):
        return [_scale_sizes(pair, max_factor, min_factor) for pair in sizes]
    return tuple(round(size * (max_factor if size == max(sizes) else min_factor)) for size in sizes)
