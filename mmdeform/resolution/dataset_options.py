"""Validate the splits of a run, and store their reading options in the run's config."""

from collections.abc import Collection, Sequence

from mmengine.config import Config

from ..config.image_size import get_prediction_scale
from ..config.task import Task
from ..config.traversal import (
    ConfigNode,
    find_mmdeform_datasets,
    get_detector_config,
    get_type_name,
    walk_config_nodes,
)
from ..datasets.bit_depth import compute_intensity_range, get_full_range
from ..datasets.box_split import BoxSplit
from ..datasets.mask_split import MaskSplit, infer_white_is_object
from ..datasets.split import DataRequirements, Split
from ..errors import DataError
from .splits import Splits

# Options that must be equal in all datasets of a run, and in later runs on its checkpoints.
SHARED_KEYS = "bit_depth holdout_share intensity_range merge_alike_classes white_is_object".split()


def get_data_requirements(cfg: Config) -> DataRequirements:
    task, scale = Task.from_model_config(get_detector_config(cfg)), get_prediction_scale(cfg)
    needs_segmentations = task.instance_masks or task.pixel_labels
    return DataRequirements(task.boxes, needs_segmentations, scale[0] if scale else None)


def find_target_errors(loader: str, splits: Sequence[Split]) -> list[str]:
    """Return a list with one error message if no split in `splits` has a target, or []."""
    reasons = [split.explain_missing_targets() for split in splits]
    if not reasons or not all(reasons):
        return []
    action = "train on" if loader == "train" else "evaluate"
    return [f"{splits[0]}: there is nothing to {action}, because {reasons[0]}"]


def require_valid_splits(cfg: Config, splits: Splits) -> None:
    """Raise one `DataError` that lists every error in `splits`."""
    requirements = get_data_requirements(cfg)
    errors = [e for group in splits.values() for s in group for e in s.collect_errors(requirements)]
    errors = errors or [e for item in splits.items() for e in find_target_errors(*item)]
    if errors:
        raise DataError.from_messages(list(dict.fromkeys(errors)))


def store_reading_options(cfg: Config, splits: Splits) -> None:
    """Write the paths and inferred options of `splits` into the datasets of `cfg`."""
    for loader, loader_splits in splits.items():
        for dataset, split in zip(find_mmdeform_datasets(cfg, loader), loader_splits):
            dataset.update(split.source.to_config(), type=dataset["type"])
            if split.holdout_share:
                dataset["holdout_share"] = split.holdout_share
            if isinstance(split, BoxSplit) and any(part.has_rle_masks for part in split.parts):
                for transform in walk_config_nodes(dataset.get("pipeline")):
                    if transform.get("poly2mask") is False:  # mmdet would drop the RLE objects.
                        transform["poly2mask"] = True
    datasets, inferred = find_mmdeform_datasets(cfg), {}
    mask_splits = [s for group in splits.values() for s in group if isinstance(s, MaskSplit)]
    if mask_splits and all(dataset.get("white_is_object") is None for dataset in datasets):
        inferred["white_is_object"] = infer_white_is_object(mask_splits)
    inherit_reading_options(datasets, [inferred, *datasets])


def store_intensity_range(cfg: Config, train_splits: Sequence[Split]) -> str | None:
    """Set `intensity_range` in each dataset of `cfg` that does not have this option.

    The range is derived from `bit_depth`, or measured on the 16-bit images of `train_splits`.
    Return a log message, or None if no range is set.
    """
    datasets = [each for each in find_mmdeform_datasets(cfg) if not each.get("intensity_range")]
    if not datasets:
        return None
    if bit_depth := datasets[0].get("bit_depth"):
        intensity_range = get_full_range(bit_depth)
    elif measured := compute_intensity_range(
        pixels for split in train_splits for pixels in split.read_16_bit_images()
    ):
        intensity_range = measured
    else:
        return None
    for dataset in datasets:
        dataset["intensity_range"] = intensity_range
    return "16-bit intensities from {} to {} are scaled to 8 bits.".format(*intensity_range)


def inherit_reading_options(
    datasets: Sequence[ConfigNode],
    sources: Sequence[ConfigNode],
    keys: Collection[str] = SHARED_KEYS,
) -> None:
    """Copy each option in `keys` from `sources` to the `datasets` in which it is not set.

    The value comes from the first source that sets the option.
    """
    for key in keys:
        source = next((source for source in sources if source.get(key) is not None), None)
        for dataset in datasets:
            if source is None or dataset.get(key) is not None:
                continue
            if key == "white_is_object" and get_type_name(dataset) != "SegmentationDataset":
                continue
            if key == "intensity_range" and dataset.get("bit_depth") != source.get("bit_depth"):
                continue  # The user's `bit_depth` replaces the source's range.
            dataset[key] = source[key]
