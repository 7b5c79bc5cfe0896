"""Open the dataset splits that the dataloaders of a config refer to."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from mmengine import dist
from mmengine.config import Config

from ..config.traversal import (
    LOADERS,
    ConfigNode,
    find_mmdeform_datasets,
    get_annotation_paths,
    get_dataset_configs,
)
from ..datasets.discovery import Source
from ..datasets.reading import SplitReader
from ..datasets.split import Split
from ..datasets.split_names import infer_split_name
from ..datasets.synthetic import DEMO, prepare_demo_split
from ..errors import DataError, UserError
from .data_sources import use_split_for_test

type Splits = dict[str, list[Split]]  # By loader, with one entry per mmdeform dataset.


def get_split_name(cfg: Config, loader: str) -> str:
    """Return the name of the split that the dataloader `loader` of `cfg` reads.

    The "val" dataloader may read the test split, and the "test" dataloader the val split.
    """
    dataset = get_dataset_configs(cfg, loader)[0]
    files = dataset.get("ann_file") or ""
    first_file = Path(files if isinstance(files, str) else files[0])
    if split_name := dataset.get("holdout") or infer_split_name(first_file):
        return split_name
    val_datasets = get_dataset_configs(cfg, "val")
    return "val" if val_datasets and val_datasets[0].get("ann_file") == files else loader


def find_missing_files(datasets: Sequence[ConfigNode]) -> list[str]:
    """Return the local annotation files of `datasets` that do not exist."""
    return [
        path
        for dataset in datasets
        if dataset.get("ann_file") != DEMO and not dataset.get("backend_args")
        for path in get_annotation_paths(dataset)
        if "://" not in path and not os.path.exists(path)
    ]


@dataclasses.dataclass
class SplitOpener:
    """An opener of the dataset splits of `cfg`.

    If a split is replaced, for example an unlabelled test split, `cfg` is updated in place.
    """

    cfg: Config
    reader: SplitReader
    work_dir: Path  # The synthetic dataset is generated here.
    messages: list[str]  # Messages for the log are appended.

    def open_loader(self, loader: str) -> list[Split]:
        datasets = get_dataset_configs(self.cfg, loader)
        self._generate_demo_data(loader)
        if missing_files := find_missing_files(datasets):
            raise DataError(
                f"no dataset: {missing_files[0]} does not exist. Put the dataset there, or pass\n"
                "  --data DIR    a dataset in COCO, VOC, YOLO or labelme format\n"
                "  --data demo   synthetic shapes, with no download"
            )
        return list(map(self.reader.open_split, find_mmdeform_datasets(self.cfg, loader)))

    def open_loaders(self, loaders: Sequence[str]) -> Splits:
        """Return the splits of `loaders`, keyed by loader name.

        If "val" reads an unlabelled test split, a holdout of the training images replaces it.
        """
        if "test" in loaders:
            return dict(test=self._open_test_loader())
        splits = {loader: self.open_loader(loader) for loader in loaders}
        if "val" in loaders and self._is_unlabelled_test("val") and self._use_holdout():
            return {loader: self.open_loader(loader) for loader in loaders}
        return splits

    def open_readable_loaders(self, errors: dict[str, str]) -> Splits:
        """Return the splits of the readable loaders.

        Add the error of each unreadable loader to `errors`.
        """
        with contextlib.suppress(DataError):  # The loop below records the error.
            self.open_loaders(["val"])
        splits = {}
        for loader in LOADERS:
            try:
                splits[loader] = self.open_loader(loader)
            except DataError as error:
                errors[loader] = str(error)
        return splits

    def open_existing_datasets(self, datasets: Sequence[ConfigNode]) -> list[Split]:
        """Return the splits of `datasets` for the leakage check.

        Return [] if a dataset is unreadable.
        """
        with contextlib.suppress(DataError, OSError):
            return [self.reader.open_split(each) for each in datasets if each["ann_file"] != DEMO]
        return []

    def _open_test_loader(self) -> list[Split]:
        """Open the split that `cfg.test_split` names.

        The default is the test split if it has labels, and otherwise the validation split.
        """
        requested = self.cfg.get("test_split")
        if requested not in (None, *LOADERS):
            raise UserError(f"--split must be one of {', '.join(LOADERS)}, got {requested!r}")
        if requested in ("train", "val") and get_dataset_configs(self.cfg, requested):
            self._generate_demo_data(requested)
            use_split_for_test(self.cfg, requested)
        splits, is_unlabelled = self.open_loader("test"), self._is_unlabelled_test("test")
        if requested == "val" and is_unlabelled:
            requested = None  # There is no validation split, so the holdout is used below.
        actual = get_split_name(self.cfg, "test")
        if requested not in (None, "train", actual):
            raise DataError(
                f"the dataset has no {requested} split, only a {actual} split. To evaluate other "
                f"annotations, pass --{requested}-ann"
            )
        if not is_unlabelled:
            return splits
        has_val_split = get_dataset_configs(self.cfg, "val") and (
            get_split_name(self.cfg, "val") != "test" or self._use_holdout()
        )
        if requested or not has_val_split:
            raise DataError(f"{splits[0]}: the test split has no labels to evaluate")
        self.messages.append(f"{splits[0]} has no labels, so the val split is evaluated.")
        use_split_for_test(self.cfg, "val")
        return self.open_loader("test")

    def _is_unlabelled_test(self, loader: str) -> bool:
        splits = self.open_loader(loader)
        is_unlabelled = bool(splits) and not any(split.labelled for split in splits)
        return is_unlabelled and get_split_name(self.cfg, loader) == "test"

    def _use_holdout(self) -> bool:
        """Configure `cfg` to validate on a holdout of the training images.

        Return False if `cfg` does not support a holdout.
        """
        train, val = (find_mmdeform_datasets(self.cfg, loader) for loader in ("train", "val"))
        if len(train) != 1 or len(val) != 1:
            return False
        sources = Source.from_config(train[0]).split_holdout()
        train[0].update(sources["train"].to_config())
        val[0].update(sources["val"].to_config())
        return True

    def _generate_demo_data(self, loader: str) -> None:
        split_name = "train" if loader == "train" else "val"
        for dataset in get_dataset_configs(self.cfg, loader):
            if dataset.get("ann_file") == DEMO:
                if dist.get_local_rank() == 0:  # One process per machine writes the files.
                    prepare_demo_split(self.work_dir, split_name)
                dist.barrier()
                dataset.update(prepare_demo_split(self.work_dir, split_name))
