"""Compare the model of a config with the model that a checkpoint was trained with.

Weights load without an error if the anchors, strides or pixel statistics differ, but the
predictions are then incorrect.
"""

import inspect
import re
from collections.abc import Mapping

from mmengine.config import Config

from ..config.baseline import remove_deformable_wrapper
from ..config.components import MODEL_REGISTRIES, get_parameter_defaults
from ..config.overrides import Overrides
from ..config.traversal import (
    ConfigNode,
    flatten_config,
    get_detector_config,
    to_builtin_types,
    walk_config_nodes,
)
from ..errors import UserError
from ..nn import make_deformable
from .metadata import Checkpoint

# Keys that affect only training or post-processing.
_IGNORED_KEYS = re.compile(
    r"""(^|\.)(train_cfg|test_cfg|init_cfg|pretrained|_scope_|num_(things_)?classes|loss\w*|balance
    |hard_examples|iou_aware|reg_decoded_bbox|frozen_stages|norm_eval|requires_grad
    |with_cp|learn_upsampling|batch_augments|pad_\w+|non_blocking|drop\w*|momentum|gain)(\.|$)""",
    re.VERBOSE,
)
# Types that compute the same output from the same weights.
_EQUIVALENT_TYPES = dict(
    LeanRPNHead="RPNHead",
    IoUAware2FCBBoxHead="Shared2FCBBoxHead",
    RefiningRoIHead="StandardRoIHead",
    SyncBN="BN",
)
_MAX_LISTED_DIFFERENCES = 8


def require_compatible_model(cfg: Config, checkpoint: Checkpoint, overrides: Overrides) -> None:
    """Raise `UserError` if `cfg.model` differs from the model config in `checkpoint`.

    The keys in `overrides` may differ.
    """
    if differences := find_model_differences(cfg, checkpoint.config, overrides):
        raise UserError(
            f"the config is incompatible with the model in {checkpoint.name}:"
            f"{format_differences(differences)}\n"
            "Use the training config, or pass each intended change in --cfg-options"
        )


def format_differences(differences: list[str]) -> str:
    return "".join(f"\n  {difference}" for difference in differences[:_MAX_LISTED_DIFFERENCES])


def find_model_differences(cfg: Config, trained_cfg: Config, overrides: Overrides) -> list[str]:
    """Return a message for each model setting that differs between `cfg` and `trained_cfg`.

    The keys in `overrides`, and settings that do not affect the network's output, are ignored.
    """
    models = [to_builtin_types(get_detector_config(each)) for each in (cfg, trained_cfg)]
    _remove_added_deformation(*models)
    configured, trained = (flatten_config(_remove_defaults(model), "model") for model in models)
    return [
        f"{key} is {configured.get(key)!r}, but was {trained.get(key)!r}"
        for key in configured | trained
        if configured.get(key) != trained.get(key)
        and not _IGNORED_KEYS.search(key)
        and key not in overrides
        and f"{key.rpartition('.')[0]}.type" not in overrides  # A new type has its own arguments.
    ]


def _remove_added_deformation(configured: object, trained: object) -> None:
    """Remove the deformable wrappers that `configured` has and `trained` does not have.

    New offsets start at zero, so these wrappers do not change the output.
    """
    if isinstance(configured, list) and isinstance(trained, list):
        for pair in zip(configured, trained):
            _remove_added_deformation(*pair)
    if isinstance(configured, dict) and isinstance(trained, dict):
        if configured.get("type") != trained.get("type"):
            remove_deformable_wrapper(configured)
        for key in configured.keys() & trained.keys():
            _remove_added_deformation(configured[key], trained[key])


def _remove_defaults(model: ConfigNode) -> ConfigNode:
    """Normalize the type names in `model`, remove default values in place, and return `model`."""
    for node in list(walk_config_nodes(model)):
        name = str(node.get("type", "")).removeprefix("mmdet.")
        if not node.get("dcn"):
            node.pop("stage_with_dcn", None)  # This key has no effect without `dcn`.
        if name == "RoIAlign":  # RoIAlign is not registered, so its default is set here.
            node.setdefault("sampling_ratio", 0)
        if name:
            node["type"] = _EQUIVALENT_TYPES.get(name, name)
        defaults = get_parameter_defaults(str(node.get("base_type") or name), MODEL_REGISTRIES)
        _remove_equal_values(node, defaults)
        if name == "Deformable" and isinstance(deform := node.get("deform"), dict):
            parameters = inspect.signature(make_deformable).parameters
            _remove_equal_values(deform, {key: each.default for key, each in parameters.items()})
            if "kind" not in deform:  # The default group count of DCNv3/v4 depends on the layer.
                _remove_equal_values(deform, dict(deform_groups=1))
    return model


def _remove_equal_values(node: ConfigNode, values: Mapping[str, object]) -> None:
    for key in node.keys() & values.keys():
        if flatten_config(node[key]) == flatten_config(values[key]):
            del node[key]
