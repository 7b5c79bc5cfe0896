"""The base class of the detection and segmentation datasets."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import cv2
from mmengine.dataset import BaseDataset

from ..errors import DataError, UserError
from .bit_depth import IntensityRange, validate_intensity_options
from .image_io import LoadCheckedImage
from .reading import get_active_reader
from .split import Split
from .synthetic import DEMO, prepare_demo_split

# Keys of the data info that metrics and visualizations read from a test sample.
_GROUND_TRUTH_KEYS = """img_id img_path stated_size exif bit_depth intensity_range instances
    category_ids seg_map_path label_map label_of_255 colors""".split()


def is_image_loading_transform(transform: object) -> TypeGuard[dict]:
    return isinstance(transform, dict) and "LoadImageFromFile" in str(transform["type"])


def build_image_loader(transform: dict) -> LoadCheckedImage:
    """Return a `LoadCheckedImage` built from `transform`, a `LoadImageFromFile` config."""
    return LoadCheckedImage(**{key: value for key, value in transform.items() if key != "type"})


class CheckedDataset(BaseDataset):
    """A dataset that validates images as it loads them, and adds the ground truth to test samples.

    Args:
        ann_file: an annotation file, or a list of files to concatenate.
        data_prefix: `img` is the image directory. By default the format's standard paths are used.
        class_file: the YOLO YAML file that defines the classes of `ann_file`.
        holdout: "train" or "val", the partition to use if the dataset has no validation split.
        holdout_share: the validation fraction. The default is 0.2.
        exif: "stored" or "upright", the orientation in which EXIF-rotated images were annotated.
        bit_depth: the number of significant bits in 16-bit images.
        intensity_range: the (low, high) values of 16-bit images that map to 0 and 255.
        drop_unlisted_classes: drop classes that are not in `metainfo["classes"]`, instead of
            raising `DataError`.
        merge_alike_classes: treat names that differ only in case as one class, even in one file.
    """

    def __init__(
        self,
        ann_file: str | Sequence[str],
        data_root: str | None = None,
        data_prefix: dict[str, str] | None = None,
        class_file: str | None = None,
        holdout: str | None = None,
        holdout_share: float | str | None = None,
        exif: str | None = None,
        bit_depth: int | None = None,
        intensity_range: IntensityRange | None = None,
        drop_unlisted_classes: bool = False,
        merge_alike_classes: bool = False,
        pipeline: Sequence[dict | Callable] = (),
        backend_args: dict | None = None,
        **kwargs: object,
    ) -> None:
        if backend_args:
            raise UserError(f"{type(self).__name__} reads local files; backend_args must be None")
        if exif not in (None, "stored", "upright"):
            raise UserError(f"exif must be 'stored' or 'upright', got {exif!r}")
        validate_intensity_options(bit_depth, intensity_range)
        self._split_config: dict[str, object] = dict(
            ann_file=ann_file,
            data_root=data_root,
            data_prefix=data_prefix,
            class_file=class_file,
            holdout=holdout,
            holdout_share=holdout_share,
            exif=exif,
        )
        self._intensity_options = dict(bit_depth=bit_depth, intensity_range=intensity_range)
        self.drop_unlisted_classes = drop_unlisted_classes
        self.merge_alike_classes = merge_alike_classes
        # Configs keep mmdet's name for the loading transform, because mmdet's tools match on it.
        transforms = [
            build_image_loader(each) if is_image_loading_transform(each) else each
            for each in pipeline
        ]
        super().__init__(pipeline=transforms, **kwargs)

    @functools.cached_property
    def split(self) -> Split:
        if self._split_config["ann_file"] == DEMO:
            self._demo_directory = tempfile.TemporaryDirectory()
            split_name = "val" if self.test_mode else "train"
            self._split_config |= prepare_demo_split(Path(self._demo_directory.name), split_name)
        return get_active_reader().open_split(self._split_config)

    @property
    def case_sensitive_keys(self) -> set[str]:
        return set() if self.merge_alike_classes else self.split.case_sensitive_keys

    def _validate_split(self) -> tuple[str, ...]:
        """Return the dataset's class names. Raise `DataError` if `split` has annotation errors."""
        if errors := self.split.get_annotation_errors():
            raise DataError.from_messages(errors)
        return tuple(self._metainfo.get("classes") or self.split.classes)

    def _reject_unlisted_classes(self, unlisted: Sequence[str], classes: Sequence[str]) -> None:
        if unlisted and not self.drop_unlisted_classes:
            loaders = ["test"] if self.test_mode else ["train", "val"]
            options = (f"{name}_dataloader.dataset.drop_unlisted_classes=True" for name in loaders)
            raise DataError(
                f"{self.split} has the classes {', '.join(unlisted)}, but the model has "
                f"{', '.join(classes)}. Check the spelling, the checkpoint and --data. To drop "
                f"the unlisted classes, pass --cfg-options {' '.join(options)}"
            )

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        part_index, image_index = info["entry"]
        image = self.split.parts[part_index].images[image_index]
        width, height = self.split.get_image_size(image)
        info.update(img_id=image.id, img_path=image.path, width=width, height=height)
        info.update(self._intensity_options, stated_size=(width, height), exif=self.split.exif)
        return info

    def prepare_data(self, idx: int) -> object:
        info = self.get_data_info(idx)
        ground_truth = {key: info[key] for key in _GROUND_TRUTH_KEYS if key in info}
        try:
            packed = self.pipeline(info)
        except cv2.error as error:
            width, height = ground_truth["stated_size"]
            raise DataError(
                f"{ground_truth['img_path']}: the pipeline failed on this {width}×{height} image "
                f"({error})"
            ) from None
        if self.test_mode and isinstance(packed, dict) and "data_samples" in packed:
            samples = packed["data_samples"]
            for sample in samples if isinstance(samples, list) else [samples]:
                sample.set_metainfo(ground_truth)
        return packed
