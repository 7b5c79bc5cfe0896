"""The runner, its hooks, and the management of its work directory."""

from .hooks import (
    OffsetStatsHook,
    PictureHook,
    ReceptiveFieldHook,
    SafeCheckpointHook,
    ScoresHook,
    StopOnNaNHook,
)
from .runner import SafeRunner
from .scheduler import build_fractional_scheduler

__all__ = [
    "OffsetStatsHook",
    "PictureHook",
    "ReceptiveFieldHook",
    "SafeCheckpointHook",
    "SafeRunner",
    "ScoresHook",
    "StopOnNaNHook",
    "build_fractional_scheduler",
]
