"""Dataset discovery, parsing and validation, training transforms, and the demo dataset."""

from .detection import DetectionDataset
from .masks import LoadSegMap
from .segmentation import SegmentationDataset
from .transforms import BrightnessJitter, ScaleJitter, SideBySide

__all__ = [
    "BrightnessJitter",
    "DetectionDataset",
    "LoadSegMap",
    "ScaleJitter",
    "SegmentationDataset",
    "SideBySide",
]
