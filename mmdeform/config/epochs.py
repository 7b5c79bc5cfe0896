"""Change the epoch count of a config, and rescale its schedule to the new length."""

from mmengine.config import Config

from ..utils.validation import require_integer
from .traversal import ConfigNode, find_config_node, get_type_name

_MAX_WARMUP_FRACTION = 0.1
_HOOK_EPOCH_KEYS = "num_last_epochs", "switch_epoch"  # Arguments of mmdet's hooks.


def set_epochs(cfg: Config, epochs: int) -> None:
    """Set the training length to `epochs`, and rescale the schedulers and hooks of `cfg`."""
    require_integer("--epochs", epochs)
    by_epoch = "max_epochs" in cfg.train_cfg
    old_length = cfg.train_cfg["max_epochs" if by_epoch else "max_iters"]
    schedulers = cfg.get("param_scheduler") or []
    cfg.param_scheduler = [
        _convert_to_fractions(scheduler, old_length, by_epoch)
        for scheduler in ([schedulers] if isinstance(schedulers, dict) else schedulers)
    ]
    if not by_epoch:
        _use_epoch_based_loop(cfg)
    for hook in cfg.get("custom_hooks") or ():
        for key in hook.keys() & _HOOK_EPOCH_KEYS:
            hook[key] = round(hook[key] * epochs / old_length)
    cfg.train_cfg.max_epochs = epochs


def _convert_to_fractions(scheduler: ConfigNode, length: int, loop_by_epoch: bool) -> ConfigNode:
    """Return `scheduler` as a `ShareOfRun` config, or unchanged if it cannot be converted.

    `length` is the original training length: in epochs if `loop_by_epoch`, otherwise in iterations.
    """
    if get_type_name(scheduler).startswith(("ShareOfRun", "ReduceOnPlateau")):
        return scheduler
    kwargs = {k: v for k, v in scheduler.items() if k not in ("_scope_", "convert_to_iter_based")}
    wrapper = dict(type="ShareOfRun", by_epoch=False, base_type=kwargs.pop("type"))
    uses_loop_unit = kwargs.pop("by_epoch", True) == loop_by_epoch
    begin, end = kwargs.pop("begin", 0), kwargs.pop("end", None)
    if not uses_loop_unit:  # The scheduler counts iterations in an epoch-based loop.
        if begin or end is None or "milestones" in kwargs:
            return scheduler
        return dict(wrapper, stop=_MAX_WARMUP_FRACTION, max_steps=end, **kwargs)
    for key in kwargs.keys() & ("T_max", "step_size"):
        kwargs[key] /= length
    if "milestones" in kwargs:
        kwargs["milestones"] = [milestone / length for milestone in kwargs["milestones"]]
    return dict(wrapper, start=begin / length, stop=min(1, (end or length) / length), **kwargs)


def _use_epoch_based_loop(cfg: Config) -> None:
    cfg.train_cfg = dict(type="EpochBasedTrainLoop", val_interval=1)
    if get_type_name(find_config_node(cfg, "train_dataloader.sampler")) == "InfiniteSampler":
        cfg.train_dataloader.sampler = dict(type="DefaultSampler", shuffle=True)
    find_config_node(cfg, "default_hooks.checkpoint").update(by_epoch=True, interval=1)
    find_config_node(cfg, "log_processor").update(by_epoch=True)
