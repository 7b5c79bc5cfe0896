"""Record a run's training curves and timings, with a bounded number of points."""

import dataclasses
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sized
from typing import NamedTuple

from mmdet.registry import HOOKS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner

from ...evaluation.formatting import METRIC_NAMES
from ...visualization.report.training import Curves
from .common import log_hook_errors, unwrap_model
from .offsets import LayerStatistics, OffsetRecordingHook

_HISTORY_KEY = "mmdeform/history"
_LOSS_POINT_COUNT, _OFFSET_POINT_COUNT = 150, 20
_PLOTTED_METRICS = """coco/bbox_mAP coco/bbox_mAP_50 coco/segm_mAP pascal_voc/mAP seg/mean_iu
    seg/pixel_accuracy""".split()


class Cost(NamedTuple):
    """The size and speed of a model. The field names are keys of `run.json`."""

    parameters: int
    training_seconds: float  # The total time of the training steps, including data loading.
    seconds_an_image: float  # The median prediction time, excluding data loading.


@dataclasses.dataclass
class History:
    """The training curves and timings of a run.

    Checkpoints store `curves` and `seconds`, which is the total time of the training steps.
    """

    curves: Curves = dataclasses.field(default_factory=dict)
    seconds: float = 0
    prediction_seconds: deque[float] = dataclasses.field(default_factory=lambda: deque(maxlen=1000))

    def add_points(self, plot: str, step: int, values: Mapping[str, float]) -> None:
        """Add `values` at `step` to the curves of `plot`.

        Existing points at or after `step` are removed, because a resumed run repeats these steps.
        """
        for name, value in values.items():
            points = self.curves.setdefault(plot, {}).setdefault(name, [])
            points[:] = [*(point for point in points if point[0] < step), [step, float(value)]]


def get_history(runner: Runner) -> History:
    """Return the `History` in the message hub of `runner`, creating it on first use."""
    if _HISTORY_KEY not in runner.message_hub.runtime_info:
        runner.message_hub.update_info(_HISTORY_KEY, History(), resumed=False)
    return runner.message_hub.get_info(_HISTORY_KEY)


def get_run_cost(runner: Runner) -> Cost:
    history = get_history(runner)
    parameter_count = sum(parameter.numel() for parameter in unwrap_model(runner).parameters())
    seconds_per_image = statistics.median(history.prediction_seconds or [0])
    return Cost(parameter_count, history.seconds, seconds_per_image)


def _complete_resumed_history(runner: Runner, resumed_info: Mapping[str, int]) -> None:
    """Rescale the stored steps to the current batch size, and run a missing validation.

    A checkpoint is saved before the validation of its iteration, so the stored curves may lack the
    metrics of that validation.
    """
    loop, curves = runner.train_loop, get_history(runner).curves
    progress, scale = runner.iter, 1.0
    if isinstance(loop, EpochBasedTrainLoop):
        progress = runner.epoch
        scale = len(loop.dataloader) * resumed_info["max_epochs"] / resumed_info["max_iters"]
    for points in (points for plot in curves.values() for points in plot.values()):
        points[:] = [[round(step * scale, 3), value] for step, value in points]
    is_scheduled = progress >= loop.val_begin and progress % loop.val_interval == 0
    was_due = is_scheduled or resumed_info["iter"] == resumed_info["max_iters"]
    last_step = max((points[-1][0] for points in curves.get("scores", {}).values()), default=0)
    if was_due and last_step < runner.iter and runner.val_loop is not None:
        runner.val_loop.run()


@HOOKS.register_module()
class HistoryHook(OffsetRecordingHook):
    """A hook that updates the `History` and saves it in checkpoints for resumed runs."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._start_time = 0.0
        self._resumed_info: dict[str, int] = {}

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        history = get_history(runner)
        checkpoint["meta"]["history"] = dict(curves=history.curves, seconds=history.seconds)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if runner._resume:
            history = History(**checkpoint.get("meta", {}).get("history", {}))
            runner.message_hub.update_info(_HISTORY_KEY, history, resumed=False)
            runtime_info = checkpoint.get("message_hub", {}).get("runtime_info", {})
            self._resumed_info = dict(runtime_info, iter=checkpoint["meta"]["iter"])

    def before_train_epoch(self, runner: Runner) -> None:
        resumed_info, self._resumed_info = self._resumed_info, {}
        if resumed_info.get("max_iters"):
            _complete_resumed_history(runner, resumed_info)
        self._restart_timer()

    def get_recording_interval(self, runner: Runner) -> int:
        return math.ceil(runner.max_iters / _OFFSET_POINT_COUNT)

    def log_offsets(self, runner: Runner, by_type: dict[str, LayerStatistics]) -> None:
        for layer_type, layers in by_type.items():
            sizes = {name: values["size"] for name, values in layers.items()}
            get_history(runner).add_points(f"{layer_type}_offsets", runner.iter + 1, sizes)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict | None = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        history = get_history(runner)
        with log_hook_errors(self, runner):
            # The message hub has host copies. Reading `outputs` would synchronize with the device.
            scalars = {
                key.removeprefix("train/"): buffer
                for key, buffer in runner.message_hub.log_scalars.items()
                if key.startswith("train/")
            }
            for name in outputs or ():
                if "loss" in name and name in scalars:
                    self._losses[name].append(scalars[name].current())
            if self.is_interval_end(runner, math.ceil(runner.max_iters / _LOSS_POINT_COUNT)):
                losses = {name: statistics.fmean(values) for name, values in self._losses.items()}
                rates = {name: scalars[name].current() for name in scalars if name.endswith("lr")}
                rates = dict(lr=rates["base_lr"]) if "base_lr" in rates else rates
                history.add_points("losses", runner.iter + 1, losses)
                history.add_points("rates", runner.iter + 1, rates)
                self._losses.clear()
        history.seconds += self._restart_timer()

    def _restart_timer(self) -> float:
        """Restart the timer, and return the seconds elapsed since the previous restart."""
        previous_time, self._start_time = self._start_time, time.perf_counter()
        return self._start_time - previous_time

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        self._restart_timer()

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: Sized = ()
    ) -> None:
        get_history(runner).prediction_seconds.append(self._restart_timer() / max(1, len(outputs)))

    before_test_iter, after_test_iter = before_val_iter, after_val_iter

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if metrics and isinstance(runner._train_loop, BaseLoop):
            keys = [key for key in _PLOTTED_METRICS if metrics.get(key, -1) >= 0]
            values = {METRIC_NAMES[key]: metrics[key] for key in keys}
            get_history(runner).add_points("scores", runner.iter, values)
        self._restart_timer()
