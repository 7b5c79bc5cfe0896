"""Restore the settings that a checkpoint stores into the config of a resumed run."""

import copy
from collections.abc import Sequence

from mmengine.config import Config

from ..checkpoints import Checkpoint
from ..checkpoints.config_sanitizer import sanitize_training_settings
from ..config.options import FULL_KEYS, Options, merge_options
from ..config.traversal import (
    LOADERS,
    ConfigNode,
    find_config_node,
    flatten_config,
    get_dataset_configs,
    to_builtin_types,
)
from .splits import find_missing_files

# Keys that determine the result of training. Other keys configure the process and its outputs.
TRAINING_KEYS = """train_cfg optim_wrapper param_scheduler auto_scale_lr randomness model no_offsets
    data_preprocessor train_dataloader val_dataloader test_dataloader val_evaluator test_evaluator
    val_cfg test_cfg activation_checkpointing compile efficient_conv_bn_eval sync_bn
    find_unused_parameters model_wrapper_cfg""".split()
HOOK_KEYS = ["default_hooks", "custom_hooks", "log_processor"]
_RESOLVER_KEYS = "fit_to_data", "override_lr", "override_size"
_LOCATION_KEYS = "type", "data_root", "ann_file", "data_prefix", "class_file", "holdout"


def select_changed_options(options: Options, checkpoint: Checkpoint) -> Options:
    """Return the `options` that are not already applied to the config in `checkpoint`.

    An applied option must not be merged again, because the resolver may have moved or scaled the
    value that the option sets.
    """
    stored = checkpoint.settings.options
    return {
        key: value
        for key, value in options.items()
        # A flag such as --lr may have replaced the value since the option was stored.
        if key in FULL_KEYS.values() or key not in stored or stored[key] != to_builtin_types(value)
    }


def restore_stored_settings(
    cfg: Config, checkpoint: Checkpoint, options: Options, keys: Sequence[str]
) -> Config:
    """Return a copy of `cfg` in which `keys` have the values that `checkpoint` stores.

    `options` override the stored values.
    """
    restored, stored = copy.deepcopy(cfg), copy.deepcopy(checkpoint.config)
    if stored is None:
        return restored
    if checkpoint.settings.repeat_count > 1 and "times" in stored.train_dataloader.dataset:
        # The resolver adds the `RepeatDataset` wrapper again.
        stored.train_dataloader.dataset = stored.train_dataloader.dataset.dataset
    settings = sanitize_training_settings(
        {key: stored[key] for key in keys if key in stored},
        {key: value for key, value in cfg.to_dict().items() if key in stored and key in keys},
        checkpoint.name,
    )
    replaced_keys = *keys, *_RESOLVER_KEYS
    for key in replaced_keys:
        restored.pop(key, None)
    for key, value in settings.items():
        restored[key] = value
    _restore_backbone_init(*(find_config_node(c, "model.backbone") for c in (restored, stored)))
    merge_options(restored, {k: v for k, v in options.items() if k.split(".")[0] in replaced_keys})
    restored.pop("fit_to_data", None)
    for loader in LOADERS:
        _replace_missing_datasets(*(get_dataset_configs(each, loader) for each in (restored, cfg)))
    return restored


def _restore_backbone_init(backbone: ConfigNode, stored_backbone: ConfigNode) -> None:
    """Copy the pretrained `init_cfg` from `stored_backbone` to `backbone`, for the saved config.

    The resumed run does not read the pretrained weights.
    """
    init_cfg = stored_backbone.get("init_cfg", {})
    if init_cfg is None:
        backbone["init_cfg"] = None
    elif isinstance(init_cfg, dict) and init_cfg.get("type") in (
        "Pretrained",
        "PretrainedBackbone",
    ):
        keys = filter(init_cfg.get, ("type", "checkpoint", "prefix"))
        backbone["init_cfg"] = {key: str(init_cfg[key]) for key in keys}


def _replace_missing_datasets(stored: list[ConfigNode], configured: list[ConfigNode]) -> None:
    """Copy the dataset paths from `configured` to `stored` if the stored files do not exist."""
    if find_missing_files(stored) and not find_missing_files(configured):
        for stored_dataset, dataset in zip(stored, configured):
            for key in _LOCATION_KEYS:
                stored_dataset.pop(key, None)
            stored_dataset.update({key: dataset[key] for key in _LOCATION_KEYS if key in dataset})


def collect_resume_warnings(requested: Config, restored: Config, options: Options) -> list[str]:
    """Return a warning for the `options`, and one for the `requested` values, that do not apply."""
    warnings = _describe_ignored_rules(options), _describe_stored_settings(requested, restored)
    return list(filter(None, warnings))


def _describe_ignored_rules(options: Options) -> str | None:
    """Return a warning if `options` set a `fit_to_data` rule, which a resumed run does not apply.

    This is not an error, because format 2 does not store which options started the run.
    """
    keys = [key for key in options if key.partition(".")[0] == "fit_to_data"]
    if not keys:
        return None
    return (
        f"A resumed run ignores {', '.join(keys)}, because the checkpoint stores the values that "
        "the rules selected. Set these values directly, or start a new run."
    )


def _describe_stored_settings(requested: Config, restored: Config) -> str | None:
    """Return a warning that lists the values in which `restored` differs from `requested`."""
    requested_values, values = (
        flatten_config(
            to_builtin_types({key: settings.get(key) for key in TRAINING_KEYS + HOOK_KEYS})
        )
        for settings in (requested.to_dict(), restored.to_dict())
    )
    # The resolver derives these from the dataset, and --lr replaces the stored learning rate.
    ignored = ".dataset.", "_evaluator", "num_classes", ".init_cfg"
    overridden_key = FULL_KEYS["lr"] if "override_lr" in restored else None
    differences = [
        f"{key}={values.get(key)!r}"
        for key in values | requested_values
        if values.get(key) != requested_values.get(key)
        and key != overridden_key
        and not any(part in key for part in ignored)
    ]
    if not differences:
        return None
    return (
        f"The resumed run keeps stored settings that differ from the config file: "
        f"{', '.join(differences)}. To change a setting, pass a flag or --cfg-options."
    )
