"""Read mmdet's installed model index, which lists a checkpoint for most mmdet configs."""

import functools
from collections.abc import Iterator
from pathlib import Path, PurePath

import mmengine
from mmdet.registry import DATASETS
from mmengine.config import Config

from .loader import MMDET_CONFIG_DIRECTORY, read_config
from .traversal import get_dataset_configs


@functools.cache
def read_model_index() -> dict[Path, str]:
    """Return the checkpoint URL of each listed config file."""
    root = MMDET_CONFIG_DIRECTORY.parent
    # The file names are unique, and some of the index's directory names are incorrect.
    paths = {path.name: path.resolve() for path in MMDET_CONFIG_DIRECTORY.rglob("*.py")}
    return {
        paths[name]: model["Weights"]
        for metafile in mmengine.load(root / "model-index.yml")["Import"]
        for model in mmengine.load(root / metafile)["Models"]
        if isinstance(model.get("Weights"), str)  # A tracker may list several checkpoints.
        and (name := PurePath(model["Config"]).name) in paths
    }


def find_listed_configs(filename: str) -> Iterator[Path]:
    """Yield the paths of `filename` and its base configs that are in the index, depth first."""
    path = Path(filename).resolve()
    if path in read_model_index():
        yield path
    elif path.parent == (MMDET_CONFIG_DIRECTORY / "_base_/models").resolve():
        yield from (each for each in read_model_index() if each.stem == f"{path.stem}_1x_coco")
    for base in Config._get_base_files(filename):
        yield from find_listed_configs(Config._get_cfg_path(base, filename)[0])


def find_listed_classes(checkpoint_name: str) -> list[str] | None:
    """Return the class names of the indexed checkpoint with `checkpoint_name`'s file name.

    The names come from the test dataset of its config. Return None if they are unknown.
    """
    for path, url in read_model_index().items():
        if PurePath(url).name == PurePath(checkpoint_name).name:
            for dataset in get_dataset_configs(read_config(path), "test")[:1]:
                defaults = getattr(DATASETS.get(dataset["type"]), "METAINFO", {})
                return list((dataset.get("metainfo") or defaults).get("classes") or ()) or None
    return None
