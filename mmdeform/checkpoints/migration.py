"""Migrate a checkpoint record to the current format. Only this module handles older formats."""

from ..config.traversal import ConfigNode, find_mmdeform_datasets, flatten_config
from ..datasets.holdout import SHUFFLED
from ..errors import UserError

FORMAT_VERSION = 3

# Model settings of the built-in configs that changed after format 1: (key, current, previous).
_CHANGED_DEFAULTS = [
    # The small detectors.
    ("neck.num_outs", 5, 3),
    ("rpn_head.anchor_generator.scales", [2, 3, 4.5], [3, 4.5]),
    ("rpn_head.anchor_generator.ratios", [0.25, 0.5, 1.0, 2.0, 4.0], [0.5, 1.0, 2.0]),
    ("rpn_head.anchor_generator.strides", [8, 16, 32, 64, 128], [8, 16, 32]),
    ("roi_head.bbox_head.gamma", 0.03, None),
    # The demo.
    ("backbone.dilations", [1, 1, 1, 1], [1, 1, 1, 2]),
    ("backbone.out_indices", [3], [2, 3]),
    ("backbone.deform.layers", ["layer4.0.conv2", "layer4.1"], ["layer4.0.conv1", "layer4.1"]),
    ("rpn_head.anchor_generator.scales", [3, 6], [3, 5, 8]),
    ("rpn_head.anchor_generator.ratios", [1.0], [0.5, 1.0, 2.0]),
]
_RENAMED_IN_FORMAT_3 = dict(
    image_size="image_size",
    written_scale="configured_scale",
    most_objects="max_objects",
    repeats="repeat_count",
    shrinking="downscale_factor",
    begun_in_format_1="is_bit_depth_assumed",
)


def migrate_record(record: ConfigNode, checkpoint_name: str) -> None:
    """Update `record`, the value of `meta["mmdeform"]`, to `FORMAT_VERSION` in place."""
    version = record["format_version"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"checkpoint {checkpoint_name} has format_version={version}, but this release reads "
            f"1 to {FORMAT_VERSION}: upgrade mmdeform"
        )
    for migrate in (_migrate_format_1, _migrate_format_2)[version - 1 :]:
        migrate(record)


def _migrate_format_1(record: ConfigNode) -> None:
    """Add to `record` the dataset options that format 1 applied implicitly."""
    for dataset in find_mmdeform_datasets(record["config"]):
        dataset.update(bit_depth=16, merge_alike_classes=True)
        if dataset.get("holdout"):
            dataset["holdout_share"] = SHUFFLED
    record["choices"] = dict(begun_in_format_1=True)
    record["unrecorded_outputs"] = "metrics.json", "predictions.json"


def _migrate_format_2(record: ConfigNode) -> None:
    """Rename the keys of `record["choices"]`, and add its `model_changes` list."""
    choices, model = record["choices"], flatten_config(record["config"]["model"])
    changes = []
    if choices.get("begun_in_format_1"):
        changes += [list(entry) for entry in _CHANGED_DEFAULTS if model.get(entry[0]) == entry[2]]
    if scales := choices.get("anchor_scales"):
        key = "rpn_head.anchor_generator.scales"
        changes.append([key, choices["written_anchor_scales"], scales])
    renamed = {new: choices[old] for old, new in _RENAMED_IN_FORMAT_3.items() if old in choices}
    record["choices"] = dict(renamed, model_changes=changes)
