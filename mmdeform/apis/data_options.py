"""The dataset options that training, testing and checking share."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..config import Task
from ..config.options import Options, merge_options
from ..config.traversal import LOADERS, find_mmdeform_datasets
from ..datasets.bit_depth import get_full_range, validate_intensity_options
from ..datasets.discovery import Source, find_sources
from ..datasets.synthetic import DEMO
from ..errors import DataError, UserError
from ..resolution.data_sources import attach_demo_data, attach_sources

type PathLike = str | os.PathLike[str]


@dataclasses.dataclass
class DataOptions:
    """The values of the dataset flags. For example, `train_ann` is the value of `--train-ann`."""

    data: PathLike | None = None
    train_ann: PathLike | None = None
    val_ann: PathLike | None = None
    test_ann: PathLike | None = None
    train_images: PathLike | None = None
    val_images: PathLike | None = None
    test_images: PathLike | None = None
    exif: str | None = None
    bit_depth: int | None = None

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any]) -> "DataOptions":
        if unknown_names := kwargs.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise UserError(f"unknown keyword argument: {', '.join(sorted(unknown_names))}")
        return cls(**kwargs)

    def _get_paths(self, suffix: str) -> dict[str, Path]:
        paths = {split: getattr(self, f"{split}_{suffix}") for split in LOADERS}
        return {split: Path(path) for split, path in paths.items() if path}

    @property
    def has_dataset(self) -> bool:
        return bool(self.data or self._get_paths("ann"))

    def find_sources(self, prefer_masks: bool) -> dict[str, Source]:
        """Return the dataset sources by split name.

        If the dataset has both masks and boxes, `prefer_masks` selects the masks.
        """
        root = Path(self.data) if self.data else None
        return find_sources(root, self._get_paths("ann"), self._get_paths("images"), prefer_masks)

    def apply(
        self, cfg: Config, required_splits: Sequence[str], options: Options | None = None
    ) -> None:
        """Configure the dataloaders of `cfg` to read this dataset.

        Raise `DataError` if a split in `required_splits` has a dataloader but no source. The
        dataloader keys in `options` are merged again afterwards, so they take precedence.
        """
        image_paths = self._get_paths("images")
        if self.data == DEMO:
            if self._get_paths("ann") or image_paths:
                raise UserError("--data demo cannot be combined with annotation or image paths")
            attach_demo_data(cfg)
        elif self.has_dataset:
            sources = self.find_sources(prefer_masks=not Task.from_model_config(cfg.model).boxes)
            for split in required_splits:
                if cfg.get(LOADERS[split]) and split not in sources:
                    raise DataError(f"found no {split} split; pass --data or --{split}-ann")
            attach_sources(cfg, sources)
        elif image_paths:
            split = next(iter(image_paths))
            raise UserError(f"--{split}-images requires --data or --{split}-ann")
        for key, value in options.items() if options and self.has_dataset else ():
            if key.partition(".")[0].endswith("_evaluator"):
                raise UserError(f"--data selects the metrics, so {key} would have no effect")
            if key.partition(".")[0] in LOADERS.values():
                merge_options(cfg, {key: value})
        self.set_image_options(cfg)

    def set_image_options(self, cfg: Config) -> None:
        """Write `exif` and `bit_depth` into every mmdeform dataset of `cfg`."""
        datasets = find_mmdeform_datasets(cfg)
        validate_intensity_options(self.bit_depth)
        if (self.exif or self.bit_depth) and not datasets:
            raise UserError("--exif and --bit-depth require mmdeform's datasets: pass --data")
        for dataset in datasets:
            if self.exif:
                dataset["exif"] = self.exif
            if self.bit_depth:
                dataset.update(
                    bit_depth=self.bit_depth, intensity_range=get_full_range(self.bit_depth)
                )
