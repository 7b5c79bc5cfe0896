"""A parameter scheduler whose positions are fractions of the training length."""

from typing import Any

from mmdet.registry import PARAM_SCHEDULERS
from mmengine.optim import OptimWrapper, _ParamScheduler

_MIN_STEPS = 2  # mmengine's schedulers need one step to set a value and one to restore it.


@PARAM_SCHEDULERS.register_module(name="ShareOfRun")
def build_fractional_scheduler(
    optimizer: OptimWrapper,
    base_type: str,
    by_epoch: bool,
    end: int,
    start: float = 0,
    stop: float = 1,
    max_steps: int | None = None,
    **kwargs: Any,
) -> _ParamScheduler:
    """Return a `base_type` scheduler for the fractions `start` to `stop` of the training length.

    The scheduler is active for at most `max_steps` iterations. `milestones`, `step_size` and
    `T_max` in `kwargs` are also fractions of the training length. `end` is the total iteration
    count, which the runner passes if `by_epoch` is False.
    """
    if by_epoch or not 0 <= start < stop <= 1:
        raise ValueError(
            "ShareOfRun requires by_epoch=False and 0 <= start < stop <= 1, got "
            f"{by_epoch=}, {start=}, {stop=}"
        )
    begin = round(start * end)
    step_count = max(_MIN_STEPS, min(round(stop * end) - begin, max_steps or end))
    if "milestones" in kwargs:  # A scheduler counts steps from its own `begin`.
        kwargs["milestones"] = [max(1, round(fraction * end)) for fraction in kwargs["milestones"]]
    for key in kwargs.keys() & ("step_size", "T_max"):
        kwargs[key] = max(1, round(kwargs[key] * end))
    default_args = dict(optimizer=optimizer, by_epoch=False, begin=begin, end=begin + step_count)
    return PARAM_SCHEDULERS.build(dict(type=base_type, **kwargs), default_args=default_args)
