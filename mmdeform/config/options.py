"""Merge `--cfg-options` into a config, and reject options that would have no effect."""

import copy
import difflib
import inspect
import re
from collections.abc import Collection, Mapping

from mmengine.config import Config
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ..errors import UserError
from .components import ALL_REGISTRIES, find_components, get_parameter_defaults
from .traversal import (
    MMDEFORM_DATASETS,
    ConfigNode,
    find_config_node,
    flatten_config,
    get_type_name,
)

type Options = Mapping[str, object]  # Values by dotted key.

# Full keys of the options that users often give without their parent nodes.
FULL_KEYS = dict(
    max_epochs="train_cfg.max_epochs",
    val_interval="train_cfg.val_interval",
    batch_size="train_dataloader.batch_size",
    num_workers="train_dataloader.num_workers",
    lr="optim_wrapper.optimizer.lr",
    base_lr="optim_wrapper.optimizer.lr",
    seed="randomness.seed",
    train_pipeline="train_dataloader.dataset.pipeline, or --size",
    test_pipeline="test_dataloader.dataset.pipeline, or --size",
    data_root="--data",
)
# Top-level keys that a runner reads. Any other key is only a variable of the config file.
_RUNNER_KEYS = {
    *inspect.signature(Runner.__init__).parameters,
    *"""activation_checkpointing compile custom_imports efficient_conv_bn_eval fit_to_data
    find_unused_parameters model_wrapper_cfg no_offsets override_lr override_size runner_type
    sync_bn test_split tta_model tta_pipeline""".split(),
}
# Keys that registries and builders remove from a typed node before they call its constructor.
_BUILDER_KEYS = """type _scope_ constructor convert_to_iter_based fallback_on_stride keep_ratio
    override paramwise_cfg priority requires_grad""".split()
# Nodes that are not constructor arguments and so ignore unknown keys, with their optional keys.
_OPTIONAL_KEYS = {
    r"model\.(train|test)_cfg.*\.nms": """type iou_threshold sigma min_score method offset
        score_threshold max_num class_agnostic split_thr""",
    r"model\.train_cfg(\.\d+|\.(rpn|rcnn)(\.\d+)?)?": "debug",
    r"model\.(train_cfg\.rpn_proposal|test_cfg\.rpn)": "nms_pre min_bbox_size",
    r"model\.test_cfg": "",
    r"model\.test_cfg\.rcnn": "refine_proposals",
    r"\w+_dataloader": " ".join(inspect.signature(DataLoader).parameters),
    r".*\.filter_cfg": "filter_empty_gt min_size bbox_min_size",
    r".*\.data_prefix": "img seg sub_data_root",
    r".*\.metainfo": "classes palette thing_classes stuff_classes",
    r".*\.paramwise_cfg": """custom_keys bias_lr_mult bias_decay_mult norm_decay_mult decay_rate
        dwconv_decay_mult flat_decay_mult dcn_offset_lr_mult bypass_duplicate decay_type
        num_layers""",
    r".*\.custom_keys\.[^.]+": "lr_mult decay_mult",
    "auto_scale_lr": "enable base_batch_size",
    "default_hooks": "runtime_info timer sampler_seed logger param_scheduler checkpoint report",
    "env_cfg": "cudnn_benchmark mp_cfg dist_cfg resource_limit",
    "fit_to_data": "image_size repeats side_by_side anchors optimizer backbone_lr",
    "randomness": "seed diff_rank_seed deterministic",
}
_REFINEMENT_KEY = "model.test_cfg.rcnn.refine_proposals"
# Types that --data and --amp give to these nodes after the options are merged.
_FLAG_TYPES = dict(dataset=MMDEFORM_DATASETS, optim_wrapper=("AmpOptimWrapper",))


def format_suggestion(name: str, candidates: Collection[str]) -> str:
    """Return a sentence that suggests the closest match for `name` in `candidates`.

    Return "" if no candidate is similar to `name`.
    """
    matches = difflib.get_close_matches(name, candidates, 1)
    return f" Did you mean {matches[0]}?" if matches else ""


def merge_options(cfg: Config, options: Options) -> None:
    """Merge `options` into `cfg`, without validating their keys."""
    for key, value in options.items():
        try:
            cfg.merge_from_dict({key: copy.deepcopy(value)})
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"--cfg-options: cannot set {key}={value!r}: {error}") from error


def apply_options(cfg: Config, options: Options) -> None:
    """Merge `options` into `cfg`. Raise `UserError` for a key that no component reads."""
    for key in options:
        name = key.partition(".")[0]
        if name not in _RUNNER_KEYS:
            reason = "only a variable of the config file" if name in cfg else "not a config key"
            suggestion = format_suggestion(name, _RUNNER_KEYS)
            if name in FULL_KEYS:
                suggestion = f" Did you mean {FULL_KEYS[name]}?"
            raise UserError(f"--cfg-options: {name} is {reason}.{suggestion}")
        if key.startswith("fit_to_data.") and "fit_to_data" not in cfg:
            raise UserError(
                f"--cfg-options {key}: the config has no fit_to_data. A saved config contains the "
                "resolved values: set them directly, or start from the built-in config"
            )
    original = cfg.to_dict()
    merge_options(cfg, options)
    for name, merged in cfg.to_dict().items():
        if flatten_config(merged) != flatten_config(original.get(name)):
            _validate_added_keys(original.get(name), merged, name)
    if flatten_config(dict(options)).get(_REFINEMENT_KEY):
        _require_refining_head(get_type_name(find_config_node(cfg, "model.roi_head")))


def _require_refining_head(type_name: str) -> None:
    heads = find_components(type_name, ALL_REGISTRIES)
    if not all(hasattr(head, "refines_proposals") for head in heads):
        hint = ". Also pass model.roi_head.type=RefiningRoIHead"
        raise UserError(
            f"--cfg-options: {type_name} ignores {_REFINEMENT_KEY}"
            f"{hint if type_name == 'StandardRoIHead' else ''}"
        )


def _validate_added_keys(original: object, merged: object, path: str) -> None:
    """Raise `UserError` for an unknown key that is in `merged` but not in `original`.

    `path` is the dotted key of both nodes.
    """
    if isinstance(merged, list) and isinstance(original, list):
        for index, (original_item, item) in enumerate(zip(original, merged)):
            _validate_added_keys(original_item, item, f"{path}.{index}")
    if not isinstance(merged, dict):
        return
    original = original if isinstance(original, dict) else {}
    for name, value in merged.items():
        adds_component = isinstance(value, dict) and "type" in value
        if name not in original and not adds_component:
            accepted_keys = _get_accepted_keys(merged, path)
            if accepted_keys is not None and name not in accepted_keys:
                suggestion = format_suggestion(name, [*original, *accepted_keys])
                raise UserError(f"--cfg-options: {path} has no option {name}.{suggestion}")
        _validate_added_keys(original.get(name), value, f"{path}.{name}")


def _get_accepted_keys(node: ConfigNode, path: str) -> list[str] | None:
    """Return the keys that may be added to `node` at `path`, or None if they are unknown."""
    for pattern, keys in _OPTIONAL_KEYS.items():
        if re.fullmatch(pattern, path):
            return keys.split()
    type_names = [get_type_name(node), *filter(None, [node.get("base_type")])]
    parameters = [get_parameter_defaults(name, ALL_REGISTRIES) for name in type_names]
    if not all(parameters):
        return None
    for name in _FLAG_TYPES.get(path.rpartition(".")[2], ()):
        parameters.append(get_parameter_defaults(name, ALL_REGISTRIES))
    return [*_BUILDER_KEYS, *(key for defaults in parameters for key in defaults)]


def validate_parameter_patterns(options: Options, parameter_names: Collection[str]) -> None:
    """Raise `UserError` if `options` add a `custom_keys` entry that matches no parameter."""
    for key in flatten_config(dict(options)):
        match = re.fullmatch(r".*\.custom_keys\.(.+)\.(lr|decay)_mult", key)
        if match and not any(match[1] in name for name in parameter_names):
            raise UserError(f"--cfg-options {key}: no parameter name contains {match[1]!r}")
