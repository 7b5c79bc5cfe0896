"""Hash the content of a dataset, to detect any change to its labels, images or masks."""

import hashlib
import io
import os
import pickle
from collections.abc import Mapping

from mmdet.registry import DATASETS


def compute_file_hash(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of the content of the file at `path`."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_dataset_hash(dataset_cfg: Mapping[str, object]) -> str:
    """Return the SHA-256 of the classes and samples of the dataset that `dataset_cfg` defines.

    A sample's `*_path` values, such as its image and mask, are hashed by file name and content.
    """
    dataset = DATASETS.build(dict(dataset_cfg, pipeline=[], filter_cfg=None, serialize_data=False))
    digest = hashlib.sha256(_serialize_value(dataset.metainfo.get("classes")))
    if os.path.isfile(dataset.ann_file or ""):  # mmdet's datasets omit classes not in their config.
        digest.update(compute_file_hash(dataset.ann_file).encode())
    for index in range(len(dataset)):
        sample = dataset.get_data_info(index)
        for key, path in sample.items():
            if key.endswith("_path") and isinstance(path, (str, os.PathLike)):
                sample[key] = (
                    os.path.basename(path),
                    os.path.isfile(path) and compute_file_hash(path),
                )
        digest.update(_serialize_value(sample))
    return digest.hexdigest()


def _serialize_value(value: object) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=4)
    pickler.fast = True  # Disables the memo, which makes the bytes depend on object identity.
    pickler.dump(value)
    return buffer.getvalue()
