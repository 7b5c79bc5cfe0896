"""Helpers that write and read small datasets without running a command."""

import pytest
from mmdet.registry import DATASETS
from mmengine.registry import DefaultScope
from PIL import Image

from mmdeform.datasets.box_split import BoxSplit
from mmdeform.datasets.discovery import find_sources
from mmdeform.datasets.formats import read_annotations
from mmdeform.datasets.mask_split import MaskSplit
from mmdeform.datasets.split import DataRequirements
from mmdeform.errors import DataError

IMAGE_SIZE = 80, 50
CLASSES = ["no", "007", "café"]
OBJECTS = dict(a=[(0, [8, 5, 40, 45]), (2, [20, 10, 80, 30])], b=[(1, [0, 0, 16, 20])], c=[])
EXPECTED_BOXES = {
    stem: [(CLASSES[label], box) for label, box in objects] for stem, objects in OBJECTS.items()
}


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


def write_image(path, size=IMAGE_SIZE, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size).save(path, "JPEG", exif=exif)


def read_split(root, split="train", exif=None):
    source = find_sources(root)[split]
    parts = [
        read_annotations(file, source.images, source.class_file, exif) for file in source.files
    ]
    return (MaskSplit if source.format.has_masks else BoxSplit)(source, parts, exif)


def read_errors(root, segmentations=False):
    """Return the errors of the train and val splits as one string."""
    requirements = DataRequirements(segmentations=segmentations)
    try:
        splits = [read_split(root, split) for split in ("train", "val")]
    except DataError as error:
        return str(error)
    return "\n".join(
        error for split in splits for error in split.collect_errors(requirements, True)
    )


def read_boxes(root, split_name="train"):
    """Return [(class name, box)] by image stem, after asserting that the split is valid."""
    split, boxes = read_split(root, split_name), {}
    assert split.collect_errors(DataRequirements()) == []
    for (part_index, _), image in zip(split.entries, split.images):
        part = split.parts[part_index]
        boxes[image.id.rpartition("/")[2]] = [
            (part.classes[instance["bbox_label"]], pytest.approx(instance["bbox"], abs=1e-3))
            for instance in part.get_instances(image, list(range(len(part.classes))))
        ]
    return boxes


def build_dataset(root, split, transforms, masks_first=False, **kwargs):
    source = find_sources(root, masks_first=masks_first)[split]
    pipeline = [dict(type=name) for name in ("LoadImageFromFile", *transforms)]
    with DefaultScope.overwrite_default_scope("mmdet"):
        return DATASETS.build(dict(source.to_config(), pipeline=pipeline, **kwargs))
