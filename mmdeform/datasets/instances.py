"""One annotated object, and the operations that combine the shapes of an image into objects."""

import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import pycocotools.mask

from .classes import IGNORED_CLASS_NAME, RESERVED_BACKGROUND_NAME
from .image_io import Size
from .instance_masks import Box, Segmentation, compress_rle, convert_to_rle

IGNORE_REGION_LABEL, BACKGROUND_LABEL = -1, -2
RESERVED_LABELS = {
    IGNORED_CLASS_NAME: IGNORE_REGION_LABEL,
    RESERVED_BACKGROUND_NAME: BACKGROUND_LABEL,
}


class IgnoreMode(enum.IntEnum):
    """The parts of an object's annotation that are excluded from training and evaluation."""

    NONE = 0
    BOX = 1  # A crowd: its pixels still belong to its class.
    BOX_AND_PIXELS = 2


@dataclasses.dataclass(slots=True)
class Instance:
    """An object, or one shape of an object. Raises `ValueError` for an invalid `box` or `area`."""

    label: int
    box: Box
    segmentation: Segmentation | None = None
    area: float = 0  # 0 selects the area of `box`.
    ignore_mode: IgnoreMode = IgnoreMode.NONE
    group_id: Hashable = None  # Shapes with the same label and `group_id` are one object.
    z_orders: list[int] | None = None  # The drawing order of each polygon, or of the RLE.

    def __post_init__(self) -> None:
        x, y, width, height = self.box
        if not math.isfinite(x + y + width + height) or width < 0 or height < 0:
            raise ValueError(
                f"invalid box x={x:g}, y={y:g}, width={width:g}, height={height:g}: expected "
                "finite values and a non-negative size"
            )
        if not 0 <= self.area < math.inf:
            raise ValueError(f"area must be finite and non-negative, got {self.area:g}")
        self.area = self.area or width * height


def subtract_background(instances: Iterable[Instance], background: Instance, size: Size) -> None:
    """Remove the pixels of `background` from the segmentation of each of `instances`, in place."""
    background_mask = pycocotools.mask.decode(convert_to_rle(background.segmentation, size))
    complement = pycocotools.mask.encode(np.asfortranarray(1 - background_mask))
    for instance in instances:
        if not instance.segmentation:
            continue
        rle = convert_to_rle(instance.segmentation, size)
        remainder = compress_rle(pycocotools.mask.merge([rle, complement], intersect=True))
        area = float(pycocotools.mask.area(remainder))
        if area == pycocotools.mask.area(rle):
            continue
        box = pycocotools.mask.toBbox(remainder).tolist()
        if box != pycocotools.mask.toBbox(rle).tolist():  # An interior hole keeps the subpixel box.
            instance.box = tuple(box)
        instance.segmentation, instance.area = remainder, area
        instance.z_orders = instance.z_orders and instance.z_orders[-1:]


def merge_groups(shapes: Iterable[Instance], size: Size) -> list[Instance]:
    """Merge the `shapes` with equal `label` and `group_id`, and return the resulting instances."""
    groups: dict[Hashable, list[Instance]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[index if shape.group_id is None else (shape.label, shape.group_id)].append(shape)
    return [_merge_shapes(group, size) if len(group) > 1 else group[0] for group in groups.values()]


def _merge_shapes(shapes: list[Instance], size: Size) -> Instance:
    boxes = np.array([shape.box for shape in shapes])
    origin, end = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
    (x, y), (width, height) = origin.tolist(), (end - origin).tolist()
    segmentations = [shape.segmentation for shape in shapes]
    z_orders = [z_order for shape in shapes for z_order in shape.z_orders or ()]
    segmentation: Segmentation
    if any(isinstance(part, dict) for part in segmentations):
        rles = [convert_to_rle(part, size) for part in segmentations]
        segmentation, z_orders = compress_rle(pycocotools.mask.merge(rles)), z_orders[-1:]
    else:
        segmentation = [
            polygon for part in segmentations if isinstance(part, list) for polygon in part
        ]
    area = sum(shape.area for shape in shapes)
    ignore_mode = max(shape.ignore_mode for shape in shapes)
    box = x, y, width, height
    return Instance(shapes[0].label, box, segmentation, area, ignore_mode, z_orders=z_orders)
