"""COCO segmentations: lists of polygons, and run-length encodings (RLE)."""

import math
from typing import Any

import numpy as np
import pycocotools.mask

from .image_io import MAX_PIXELS, Size

Box = tuple[float, float, float, float]  # (x, y, width, height)
RLE = dict[str, Any]  # "size": [height, width], and "counts": a list, or a compressed string
Segmentation = list[list[float]] | RLE  # A polygon is [x1, y1, x2, y2, ...].


def compute_box_and_area(polygon: np.ndarray) -> tuple[Box, float]:
    """Return the bounding box and the area of `polygon`, which is [vertices, (x, y)]."""
    (x, y), (width, height) = polygon.min(0).tolist(), np.ptp(polygon, axis=0).tolist()
    xs, ys = polygon.T
    return (x, y, width, height), float(abs(xs @ np.roll(ys, 1) - ys @ np.roll(xs, 1))) / 2


def convert_box_to_polygon(box: Box) -> list[float]:
    """Return the four corners of `box` as a polygon."""
    x, y, width, height = box
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def validate_segmentation(segmentation: Segmentation | None, size: Size) -> None:
    """Raise `ValueError` if pycocotools cannot decode `segmentation` for an image of `size`."""
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"image size {size} exceeds the limit of {MAX_PIXELS:,} pixels")
    try:
        if isinstance(segmentation, dict):
            _validate_rle(segmentation, *size)
        else:
            for polygon in segmentation:  # type: ignore[union-attr]
                _validate_polygon(list(map(float, polygon)), max(size))
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"expected a list of polygons or an RLE ({error!r})") from None


def _validate_polygon(coordinates: list[float], max_size: int) -> None:
    if len(coordinates) % 2:
        raise ValueError(f"a polygon has an odd coordinate count, {len(coordinates)}")
    if not math.isfinite(sum(coordinates)):
        raise ValueError("a polygon has a NaN or infinite coordinate")
    if (magnitude := max(map(abs, coordinates), default=0)) > 10 * max_size:
        raise ValueError(f"polygon coordinate {magnitude:g} exceeds 10 times the image size")


def _validate_rle(rle: RLE, width: int, height: int) -> None:
    if list(rle["size"]) != [height, width]:
        raise ValueError(f"RLE size is {rle['size']}, expected {[height, width]}")
    counts = rle["counts"] if isinstance(rle["counts"], list) else _decode_counts(rle["counts"])
    if min(counts, default=0) < 0 or sum(counts) != height * width:
        raise ValueError(f"RLE counts must be non-negative and sum to {height * width}")


def _decode_counts(text: str) -> list[int]:
    """Return the run lengths in `text`, a compressed RLE string.

    Each character encodes 5 bits. For `i > 2`, value `i` is the difference from run `i - 2`.
    """
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:  # The last character of a value; bit 4 is the sign.
            value -= 1 << shift if code & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError("RLE counts are truncated")
    return counts


def compress_rle(rle: RLE) -> RLE:
    """Return `rle` with its counts as a compressed `str`."""
    if isinstance(rle["counts"], list):
        rle = pycocotools.mask.frPyObjects(rle, *rle["size"])
    counts = rle["counts"]
    return dict(
        size=list(rle["size"]), counts=counts if isinstance(counts, str) else counts.decode()
    )


def convert_to_rle(segmentation: Segmentation | None, size: Size) -> RLE:
    """Validate `segmentation`, and return its compressed RLE in an image of `size`."""
    validate_segmentation(segmentation, size)
    if isinstance(segmentation, dict):
        return compress_rle(segmentation)
    width, height = size
    # pycocotools reads a polygon of two vertices as a box.
    polygons = [list(map(float, polygon)) for polygon in segmentation or () if len(polygon) >= 6]
    if not polygons:
        return compress_rle(dict(size=[height, width], counts=[height * width]))
    rles = pycocotools.mask.frPyObjects(polygons, height, width)
    return compress_rle(pycocotools.mask.merge(rles))
