"""Select the validation images of a dataset that has no validation split."""

import hashlib
import os
import random
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError

DEFAULT_HOLDOUT_FRACTION = 0.2
SHUFFLED = "shuffled"  # A value of `holdout_share`: select by a seeded shuffle, not by hash.


def _hash_image_name(name: str) -> float:
    """Return a deterministic hash of `name` in the range [0, 1)."""
    # Roboflow names the augmented copies of an image NAME.rf.HASH. They must be in one split.
    original_name = os.path.splitext(name)[0].partition(".rf.")[0]
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", original_name))).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


def choose_holdout_fraction(names: Sequence[str]) -> float:
    """Return the fraction nearest to 0.2 that divides `names` into two non-empty partitions."""
    hashes = sorted(set(map(_hash_image_name, names)))
    if len(hashes) < 2:
        raise DataError(f"a validation holdout requires at least 2 images, got {len(hashes)}")
    return min(max(DEFAULT_HOLDOUT_FRACTION, hashes[0]), hashes[-2])


def compute_holdout_mask(names: Sequence[str], fraction: float | str) -> list[bool]:
    """Return whether each image in `names` belongs to the validation holdout.

    `names` are paths relative to the image directory. `fraction` is the validation fraction, or
    `SHUFFLED`.
    """
    if not isinstance(fraction, str):
        return [_hash_image_name(name) <= fraction for name in names]
    order = sorted(range(len(names)), key=lambda index: Path(names[index]).name)
    random.Random(0).shuffle(order)
    val_indices = set(order[: max(1, round(DEFAULT_HOLDOUT_FRACTION * len(names)))])
    return [index in val_indices for index in range(len(names))]
