"""Get the task of a model config, and set its class count."""

from typing import NamedTuple

from .traversal import ConfigNode, find_config_node, walk_config_nodes


class Task(NamedTuple):
    """The output types that a model predicts."""

    boxes: bool
    instance_masks: bool
    pixel_labels: bool

    @classmethod
    def from_model_config(cls, model: ConfigNode) -> "Task":
        pixel_labels = bool(model.get("seg_head"))
        boxes = not pixel_labels or bool(model.get("roi_head"))
        instance_masks = any(node.get("mask_head") for node in walk_config_nodes(model))
        if model.get("panoptic_head"):  # Mask2Former predicts instances only with `instance_on`.
            instance_masks = bool(find_config_node(model, "test_cfg").get("instance_on"))
        return cls(boxes, instance_masks, pixel_labels)


def set_class_count(model: ConfigNode, class_count: int) -> None:
    """Set `num_classes` in each head of `model` that predicts the dataset's classes."""
    if any(node.get("num_stuff_classes") for node in walk_config_nodes(model)):
        return  # A panoptic model divides the classes among its heads.
    excluded_heads = [find_config_node(model, k) for k in ("rpn_head", "roi_head.semantic_head")]
    excluded_ids = set(map(id, walk_config_nodes(excluded_heads)))
    for node in walk_config_nodes(model):
        if "num_classes" in node and id(node) not in excluded_ids:
            node["num_classes"] = class_count
        if node.get("num_stuff_classes") == 0:  # Mask2Former.
            node["num_things_classes"] = class_count
            weights = find_config_node(node, "loss_cls").get("class_weight")
            if weights and len(weights) != class_count + 1:  # The last weight is the background's.
                node["loss_cls"]["class_weight"] = [1.0] * class_count + [weights[-1]]
    task = Task.from_model_config(model)
    if task.boxes and task.pixel_labels:
        model["seg_head"]["num_classes"] = class_count + 1  # Includes the background.
