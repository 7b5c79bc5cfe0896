"""Per-pixel labels of a sample, read from a mask file or rasterized from its segmentations."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pycocotools.mask
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from ..constants import IGNORE_INDEX
from ..errors import DataError
from .annotations import Color
from .classes import IGNORED_CLASS_NAME
from .image_io import open_image
from .instance_masks import Segmentation, convert_to_rle
from .listing import format_truncated_list


def read_mask_values(path: str, value_count: int, colors: Sequence[Color] = ()) -> np.ndarray:
    """Return the mask at `path` as [H, W] uint8. A pixel of color `colors[v]` has the value `v`.

    Raise `DataError` if a value is neither `IGNORE_INDEX` nor in `range(value_count)`.
    """
    with open_image(path) as image:
        if colors and image.mode in ("P", "RGB", "RGBA"):
            return _map_colors_to_values(path, np.asarray(image.convert("RGB")), colors)
        values = np.asarray(image)
    if values.ndim == 3:
        channels = values[..., : 1 if image.mode == "LA" else 3]
        if (channels != channels[..., :1]).any():
            raise DataError(
                f"{path}: is a color mask. Expected a grayscale or palette image of class indices, "
                "or a labelmap.txt with the color of each class"
            )
        if image.mode in ("LA", "RGBA") and np.ptp(values[..., -1]) and not np.ptp(channels):
            raise DataError(f"{path}: only its alpha channel varies. Expected class indices")
        values = values[..., 0]
    is_valid = (values == IGNORE_INDEX) | ((values >= 0) & (values < value_count))
    if not is_valid.all():
        invalid_values = format_truncated_list(np.unique(values[~is_valid]).tolist(), 8)
        raise DataError(
            f"{path}: has the value(s) {invalid_values}, expected 0 to {value_count - 1}, or "
            f"{IGNORE_INDEX} (ignored). To ignore another value, name it {IGNORED_CLASS_NAME} in "
            "classes.txt"
        )
    return values.astype(np.uint8)


def _map_colors_to_values(path: str, pixels: np.ndarray, colors: Sequence[Color]) -> np.ndarray:
    channel_weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    pixel_codes, color_codes = pixels @ channel_weights, np.array(colors) @ channel_weights
    order = color_codes.argsort()
    values = order[np.searchsorted(color_codes, pixel_codes, sorter=order).clip(max=len(order) - 1)]
    unmatched = pixels[color_codes[values] != pixel_codes]
    if len(unmatched):
        raise DataError(f"{path}: color {unmatched[0].tolist()} is not in labelmap.txt")
    return values.astype(np.uint8)


def _iterate_layers(sample: Mapping[str, Any]) -> Iterator[tuple[float, Segmentation | None, int]]:
    """Yield (z-order, segmentation, label) for the instances of `sample`.

    If an instance has no `z_orders`, its z-order is `-area`, so smaller objects are drawn last.
    """
    for instance in sample["instances"]:
        label = sample["label_map"][instance["bbox_label"]]
        label = IGNORE_INDEX if instance.get("ignore_pixels") else label
        segmentation, z_orders = instance.get("mask"), instance.get("z_orders", [-instance["area"]])
        if len(z_orders) == 1:
            yield z_orders[0], segmentation, label
        else:
            yield from ((z, [polygon], label) for z, polygon in zip(z_orders, segmentation))


def read_labels(sample: Mapping[str, Any]) -> np.ndarray:
    """Return the per-pixel labels of `sample` as [H, W] uint8, at the original image size."""
    if sample.get("seg_map_path"):
        label_map = sample["label_map"]
        lookup_table = np.full(256, sample["label_of_255"], np.uint8)
        lookup_table[: len(label_map)] = label_map
        values = read_mask_values(sample["seg_map_path"], len(label_map), sample["colors"])
        return lookup_table[values]
    height, width = sample["ori_shape"]
    labels = np.zeros((height, width), np.uint8)
    for _, segmentation, label in sorted(_iterate_layers(sample), key=lambda layer: layer[0]):
        try:
            rle = convert_to_rle(segmentation, (width, height))
        except ValueError as error:
            raise DataError(f"{sample['img_path']}: invalid segmentation: {error}") from None
        labels[pycocotools.mask.decode(rle) > 0] = label
    return labels


@TRANSFORMS.register_module()
class LoadSegMap(BaseTransform):
    """A transform that adds `gt_seg_map`. Insert it between `LoadImageFromFile` and `Resize`."""

    def transform(self, results: dict) -> dict:
        return dict(results, gt_seg_map=read_labels(results))
