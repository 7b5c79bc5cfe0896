"""Load the weights of a checkpoint into a model, and report the weights that do not match."""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from ..config.traversal import ConfigNode
from ..datasets.listing import format_truncated_list
from ..errors import UserError
from ..nn.convolution import match_offset_kernels
from .class_weights import remap_class_weights
from .metadata import Checkpoint, get_state_dict
from .mmcv_layers import add_zero_offsets

# Some mmdet releases saved these buffers, but the model takes their values from the config.
_PIXEL_STATISTICS_KEYS = "data_preprocessor.mean", "data_preprocessor.std"


class Mismatch(NamedTuple):
    """The state dict keys that could not be loaded."""

    missing: list[str]
    unexpected: list[str]
    wrong_shape: list[str]

    def __str__(self) -> str:
        reasons = "are missing from the checkpoint", "are not in the model", "differ in shape"
        return "; ".join(
            f"{len(keys)} weights {reason} ({format_truncated_list(keys, 3)})"
            for keys, reason in zip(self, reasons)
            if keys
        )


def load_matching_weights(model: nn.Module, state: dict[str, Tensor]) -> Mismatch:
    """Load the entries of `state` whose key and shape match `model`. This modifies `state`."""
    match_offset_kernels(model, state)
    model_state = model.state_dict()
    if hasattr(model, "adapt_weights"):
        model.adapt_weights(state)  # type: ignore[operator]
    wrong_shape = [
        key
        for key, value in model_state.items()
        if key in state and getattr(state[key], "shape", None) != value.shape
    ]
    for key in wrong_shape:
        del state[key]
    missing, unexpected = model.load_state_dict(state, strict=False)
    return Mismatch(
        [key for key in missing if key not in wrong_shape and "num_batches_tracked" not in key],
        [
            key
            for key in unexpected
            if key not in _PIXEL_STATISTICS_KEYS
            and not _is_duplicate_weight(key, state, model_state)
        ],
        wrong_shape,
    )


def _is_duplicate_weight(key: str, state: dict[str, Tensor], model_keys: Collection[str]) -> bool:
    """Return whether another top-level module in `model_keys` has the same weight as `key`.

    DDQ checkpoints store shared layers under two keys.
    """
    suffix = key.partition(".")[2]
    other_keys = [k for k in model_keys if k in state and suffix and k.partition(".")[2] == suffix]
    return any(torch.equal(state[other_key], state[key]) for other_key in other_keys)


def load_all_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load `checkpoint` into `model`. Raise `UserError` unless all weights match."""
    state = get_state_dict(checkpoint.content)
    add_zero_offsets(model, state)
    if any(mismatch := load_matching_weights(model, state)):
        raise _create_mismatch_error(checkpoint, mismatch)


def load_fine_tuning_weights(
    model: nn.Module, model_config: ConfigNode, classes: Sequence[str], checkpoint: Checkpoint
) -> None:
    """Load `checkpoint` into `model`, matching the class weights to `classes` by name.

    A head may have missing or extra weights, and any top-level module except the backbone may be
    added or removed. Any other mismatch raises `UserError`.
    """
    state = get_state_dict(checkpoint.content)
    checkpoint_modules = {key.partition(".")[0] for key in state}
    shared_modules = {"backbone"} | checkpoint_modules & dict(model.named_children()).keys()
    class_summary = remap_class_weights(state, checkpoint.classes, model, model_config, classes)
    add_zero_offsets(model, state)
    mismatch = load_matching_weights(model, state)
    unmatched_modules = {key.partition(".")[0] for key in mismatch.missing + mismatch.unexpected}
    if mismatch.wrong_shape or any("head" not in m for m in unmatched_modules & shared_modules):
        raise _create_mismatch_error(checkpoint, mismatch)
    if any(mismatch):
        print_log(f"The checkpoint is partially loaded: {mismatch}", "current", logging.WARNING)
    if class_summary:
        print_log(class_summary, "current")


def _create_mismatch_error(checkpoint: Checkpoint, mismatch: Mismatch) -> UserError:
    return UserError(f"checkpoint {checkpoint.name} does not match the config's model: {mismatch}")
