"""Conversion of 16-bit pixels to 8 bits, with one intensity range for a whole dataset."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import UserError

IntensityRange = tuple[int, int]  # (low, high), inclusive

# The fraction of an image's values, at each end, that is treated as dead or hot pixels.
OUTLIER_FRACTION = 0.001


def get_full_range(bit_depth: int) -> IntensityRange:
    """Return the range of all values with `bit_depth` bits: (0, 4095) for 12."""
    return 0, (1 << bit_depth) - 1


def validate_intensity_options(
    bit_depth: int | None, intensity_range: Sequence[int] | None = None
) -> None:
    """Raise `UserError` if `bit_depth` or `intensity_range` is invalid. None is accepted."""
    if bit_depth not in (None, *range(8, 17)):
        raise UserError(f"bit_depth (--bit-depth) must be from 8 to 16, got {bit_depth!r}")
    match intensity_range:
        case None:
            return
        case [int(low), int(high)] if low < high:
            return
    raise UserError(
        f"intensity_range must be two integers (low, high) with low < high, got {intensity_range!r}"
    )


def compute_intensity_range(images: Iterable[np.ndarray]) -> IntensityRange | None:
    """Return the smallest range that covers each of the 16-bit `images`, outliers excluded.

    Returns None if `images` is empty.
    """
    ranges, has_images = [], False
    for pixels in images:
        has_images = True
        low, high = np.quantile(pixels, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest")
        if low == high:  # On a constant background, the outliers are the objects.
            low, high = pixels.min(), pixels.max()
        if low < high:  # Skip a constant image, which has no intensity range.
            ranges.append((int(low), int(high)))
    if not ranges:
        return get_full_range(16) if has_images else None
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def estimate_bit_depth(pixels: np.ndarray) -> int:
    """Return the number of bits, from 8 to 16, that `pixels` uses, outliers excluded."""
    fractions = (np.count_nonzero(pixels >= 1 << bit) / pixels.size for bit in range(8, 16))
    return 8 + sum(bool(fraction > OUTLIER_FRACTION) for fraction in fractions)


def convert_to_uint8(
    pixels: np.ndarray, bit_depth: int | None = None, intensity_range: IntensityRange | None = None
) -> np.ndarray:
    """Return `pixels` as uint8, with `intensity_range` mapped linearly to the range 0 to 255.

    Values outside the range are clipped. If `intensity_range` is None, the range is the full range
    of `max(bit_depth, estimate_bit_depth(pixels))` bits.
    """
    low, high = intensity_range or get_full_range(max(bit_depth or 8, estimate_bit_depth(pixels)))
    levels = pixels.astype(np.float32)  # Exact for 16 bits, and equal to the exported graph.
    levels -= low
    levels /= (high - low + 1) / 256
    return levels.clip(0, 255, out=levels).astype(np.uint8)
