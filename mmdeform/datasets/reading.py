"""Open the split that a dataset config refers to, parsing each annotation file once."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from ..utils.memory import pause_garbage_collection
from .box_split import BoxSplit
from .discovery import Source
from .formats import read_annotations
from .mask_split import MaskSplit
from .split import Split

_active_reader: "ContextVar[SplitReader | None]" = ContextVar("split_reader", default=None)


class SplitReader:
    """A reader that caches parsed annotation files and `Split` objects."""

    def __init__(self) -> None:
        self._read_annotations = functools.cache(read_annotations)
        self._splits: dict[Hashable, Split] = {}

    def open_split(self, dataset: Mapping[str, Any]) -> Split:
        """Return the split for `dataset`, the config of an mmdeform dataset."""
        key = _get_cache_key(dataset)
        if key not in self._splits:
            source, exif = Source.from_config(dataset), dataset.get("exif")
            with pause_garbage_collection():
                parts: list = [
                    self._read_annotations(file, source.images, source.class_file, exif)
                    for file in source.files
                ]
            split_class = MaskSplit if source.format.has_masks else BoxSplit
            self._splits[key] = split_class(source, parts, exif, dataset.get("holdout_share"))
        return self._splits[key]

    def cache_split(self, dataset: Mapping[str, Any], split: Split) -> None:
        """Store `split` in the cache, so that `open_split(dataset)` returns `split`."""
        self._splits[_get_cache_key(dataset)] = split

    @contextlib.contextmanager
    def share_with_datasets(self) -> Iterator[None]:
        """Make datasets that are built inside the `with` block use this reader's cache."""
        token = _active_reader.set(self)
        try:
            yield
        finally:
            _active_reader.reset(token)


def get_active_reader() -> SplitReader:
    """Return the reader of the enclosing `share_with_datasets` block, or a new `SplitReader`."""
    return _active_reader.get() or SplitReader()


def _get_cache_key(dataset: Mapping[str, Any]) -> Hashable:
    source = Source.from_config(dataset)
    return source, dataset.get("exif"), dataset.get("holdout_share") if source.holdout else None
