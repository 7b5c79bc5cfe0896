"""Create a separate log for each run, and close the log when the run ends."""

import datetime
import logging
from pathlib import Path

from mmengine import dist
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

# mmengine averages each scalar with "loss" or "time" in its name. Exclude per-class metrics.
AVERAGED_SCALARS_PATTERN = r"^(?!.*\b(coco|seg|pascal_voc)/).*(loss|time|grad_norm)"

_TIMESTAMP_FORMAT = "%Y%m%d_%H%M%S"


def attach_package_logger(logger: logging.Logger) -> None:
    """Send the records of the "mmdeform" logger, which the operators use, to `logger`."""
    logging.getLogger("mmdeform").parent = logger


def find_unused_timestamp(timestamp: str, work_dir: str) -> str:
    """Return the earliest unused timestamp that is not before `timestamp`.

    A timestamp is used if a log directory in `work_dir` or an mmengine scope is named after it.
    """
    start_time = datetime.datetime.strptime(timestamp, _TIMESTAMP_FORMAT)
    while Path(work_dir, timestamp).exists() or any(
        name.endswith(timestamp) for name in DefaultScope._instance_dict
    ):
        start_time += datetime.timedelta(seconds=1)
        timestamp = start_time.strftime(_TIMESTAMP_FORMAT)
    timestamps = [timestamp]
    dist.broadcast_object_list(timestamps)
    return timestamps[0]


def close_logs(runner: Runner) -> None:
    """Release the logger, message hub and visualizer of `runner` from mmengine's caches."""
    attach_package_logger(logging.root)
    for handler in list(runner.logger.handlers):
        runner.logger.removeHandler(handler)
        handler.close()
    for manager in (MMLogger, MessageHub, Visualizer, type(runner.visualizer)):
        manager._instance_dict.pop(runner.experiment_name, None)
