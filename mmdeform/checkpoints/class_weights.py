"""Map the class-specific weights of a checkpoint to another list of classes, by class name."""

import copy
from collections.abc import Sequence

import torch
from mmdet.models.dense_heads import YOLOV3Head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..config.task import set_class_count
from ..config.traversal import ConfigNode
from ..datasets.classes import add_background_class, map_names_to_labels
from ..datasets.listing import format_truncated_list


def remap_class_weights(
    state: dict[str, Tensor],
    old_classes: Sequence[str] | None,
    model: nn.Module,
    model_config: ConfigNode,
    classes: Sequence[str],
) -> str | None:
    """Convert `state` from `old_classes` to `classes` in place, and return a log message.

    The rows of new classes get the initial weights of `model`. `old_classes` is None if the
    checkpoint has no class names. Return None if `state` needs no conversion.
    """
    initial_state = model.state_dict()
    shared_keys = [key for key in initial_state if key in state]
    has_same_shapes = all(state[key].shape == initial_state[key].shape for key in shared_keys)
    if old_classes == list(classes) or (old_classes is None and has_same_shapes):
        return None
    old_classes = old_classes or []
    labels = _match_classes(classes, old_classes)
    new_classes = [name for name, label in zip(classes, labels) if label < 0]
    class_axes = _find_class_axes(initial_state, model_config, len(classes))
    missing_keys = sorted(key for key in class_axes.keys() - state.keys() if "offset" not in key)
    reinitialized_layers = [key.rpartition(".")[0] for key in missing_keys]
    for key in filter(class_axes.__contains__, shared_keys):
        axis, rows_per_class = class_axes[key]
        old, initial = (each[key].cpu().movedim(axis, 0) for each in (state, initial_state))
        names = old_classes, classes
        if key.startswith("seg_head."):
            names = (
                _get_pixel_classes(old_classes, len(old)),
                _get_pixel_classes(classes, len(initial)),
            )
        layout = _get_row_layout(model, key, axis, rows_per_class)
        rows = (
            _copy_class_rows(old, initial, names[0], names[1], *layout)
            if max(labels) >= 0
            else None
        )
        if rows is None:
            reinitialized_layers.append(key.rpartition(".")[0])
        elif _is_objectness_layer(model, key):
            rows[0] = old[0]
        state[key] = (initial if rows is None else rows).movedim(0, axis)
    summary = f"{len(classes) - len(new_classes)} of {len(classes)} classes are in the checkpoint."
    if new_classes:
        summary += f" New classes: {format_truncated_list(new_classes)}."
    if reinitialized_layers:
        summary += f" Reinitialized class layers: {', '.join(dict.fromkeys(reinitialized_layers))}."
    return summary


def _match_classes(classes: Sequence[str], old_classes: Sequence[str]) -> list[int]:
    """Return the index in `old_classes` of each name in `classes`, or -1 for a new name.

    Underscores match spaces, because mmdet uses both "hot dog" and "hot_dog".
    """
    spaced = [[name.replace("_", " ") for name in names] for names in (classes, old_classes)]
    labels = zip(map_names_to_labels(classes, old_classes), map_names_to_labels(*spaced))
    return [label if label >= 0 else spaced_label for label, spaced_label in labels]


def _find_class_axes(
    model_state: dict[str, Tensor], model_config: ConfigNode, class_count: int
) -> dict[str, tuple[int, int]]:
    """Return (axis, rows per class) for each weight whose shape depends on `class_count`."""
    other_config = copy.deepcopy(model_config)
    set_class_count(other_config, class_count - 1 if class_count > 2 else class_count + 1)
    with torch.random.fork_rng(devices=[]):
        other_state = MODELS.build(other_config).state_dict()
    return {
        key: (axis, abs(size - other_size))
        for key in model_state.keys() & other_state.keys()
        for axis, (size, other_size) in enumerate(
            zip(model_state[key].shape, other_state[key].shape)
        )
        if size != other_size
    }


def _get_pixel_classes(classes: Sequence[str], row_count: int) -> Sequence[str]:
    """Return `classes`, with a background class first if `row_count` exceeds the class count."""
    return add_background_class(classes) if row_count > len(classes) else classes


def _get_row_layout(
    model: nn.Module, key: str, axis: int, rows_per_class: int
) -> tuple[int, int, bool]:
    """Return the row layout of the weight `key` of `model` along `axis`.

    The result is (anchor count, consecutive rows per class, whether the class rows are last).
    """
    head = model.get_submodule(key.partition(".")[0]) if "." in key else model
    if isinstance(head, BaseDenseHead):  # YOLOv3 has five box rows before each anchor's classes.
        return rows_per_class, 1, isinstance(head, YOLOV3Head)
    return 1, rows_per_class, axis > 0  # PointRend's inputs are features, then class logits.


def _copy_class_rows(
    old: Tensor,
    initial: Tensor,
    old_classes: Sequence[str],
    classes: Sequence[str],
    anchor_count: int,
    block_size: int,
    classes_are_last: bool,
) -> Tensor | None:
    """Return a copy of `initial` with the rows of `old` for each class in `old_classes`.

    Rows that belong to no class, such as the background row, are also copied from `old`. Return
    None if the shapes of `old` and `initial` are incompatible.
    """
    added_rows = (len(classes) - len(old_classes)) * anchor_count * block_size
    if old.shape != (len(initial) - added_rows, *initial.shape[1:]):
        return None
    shape = anchor_count, -1, block_size
    old, result = old.unflatten(0, shape).to(initial.dtype), initial.unflatten(0, shape).clone()
    other_count = result.shape[1] - len(classes)
    labels = _match_classes(classes, old_classes)
    if classes_are_last:
        indices = [*range(other_count), *(i + other_count if i >= 0 else -1 for i in labels)]
    else:
        indices = [*labels, *range(len(old_classes), old.shape[1])]
    old_indices = torch.tensor(indices)
    result[:, old_indices >= 0] = old[:, old_indices[old_indices >= 0]]
    return result.flatten(0, 2)


def _is_objectness_layer(model: nn.Module, key: str) -> bool:
    """Return whether `key` is in Deformable DETR's encoder classifier, which uses only row 0."""
    if type(model).__name__ != "DeformableDETR" or not (
        model.as_two_stage and model.with_box_refine
    ):
        return False
    encoder_index = len(list(model.get_submodule("bbox_head.cls_branches").children())) - 1
    return key.startswith(f"bbox_head.cls_branches.{encoder_index}.")
