"""The runner hooks, which are registered in mmdet's `HOOKS` registry."""

from .checkpoints import SafeCheckpointHook
from .divergence import StopOnNaNHook
from .history import HistoryHook
from .metrics import ScoresHook
from .offsets import OffsetStatsHook
from .progress import ProgressHook
from .receptive_fields import ReceptiveFieldHook
from .report import ReportHook
from .visualization import PictureHook

__all__ = [
    "HistoryHook",
    "OffsetStatsHook",
    "PictureHook",
    "ProgressHook",
    "ReceptiveFieldHook",
    "ReportHook",
    "SafeCheckpointHook",
    "ScoresHook",
    "StopOnNaNHook",
]
