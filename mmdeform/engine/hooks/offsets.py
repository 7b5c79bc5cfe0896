"""Measure the offsets of deformable layers during training, without affecting the training."""

import abc
import contextlib
import functools
import statistics
from collections.abc import Mapping

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...analysis.offset_recorder import filter_samplings, record_samplings
from ...analysis.sampling import AttentionSampling, ConvSampling, PoolSampling, Sampling
from ..console import PROGRESS
from .common import log_hook_errors, unwrap_model

LayerStatistics = Mapping[str, Mapping[str, float]]  # By layer name.
_SAMPLING_TYPES = dict(conv=ConvSampling, pool=PoolSampling, attention=AttentionSampling)
_SUMMARY_FORMATS = dict(
    conv="conv {size:.3f} px, dilation {dilation:.2f}, {off_map:.0%} out of bounds",
    pool="pool {size:.3f} of the RoI size, {off_map:.0%} out of bounds",
    attention="attention {size:.3f} px, {off_map:.0%} out of bounds",
)


class OffsetRecordingHook(Hook, abc.ABC):
    """A base class for hooks that record offsets on rank 0 at a fixed iteration interval.

    In all other iterations, the hook runs no operation on the device.
    """

    def __init__(self) -> None:
        self._recording = contextlib.ExitStack()
        self._samplings: dict[str, Sampling] = {}

    @abc.abstractmethod
    def get_recording_interval(self, runner: Runner) -> int:
        """Return the recording interval in iterations. The last iteration is always recorded."""

    @abc.abstractmethod
    def log_offsets(self, runner: Runner, by_type: dict[str, LayerStatistics]) -> None:
        """Log the statistics `by_type`, whose keys are "conv", "pool" and "attention"."""

    def is_interval_end(self, runner: Runner, interval: int) -> bool:
        return self.every_n_train_iters(runner, interval) or self.is_last_train_iter(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        if runner.rank == 0 and self.is_interval_end(runner, self.get_recording_interval(runner)):
            error_handler = functools.partial(log_hook_errors, self, runner)
            with error_handler():
                recorder = record_samplings(unwrap_model(runner), error_handler)
                self._samplings = self._recording.enter_context(recorder)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict | None = None
    ) -> None:
        self._recording.close()
        samplings, self._samplings = self._samplings, {}
        if not samplings:
            return
        with log_hook_errors(self, runner):
            by_type: dict[str, LayerStatistics] = {}
            for layer_type, sampling_type in _SAMPLING_TYPES.items():
                layers: dict[str, Sampling] = filter_samplings(samplings, sampling_type)
                if layers:
                    by_type[layer_type] = {n: s.compute_statistics() for n, s in layers.items()}
            self.log_offsets(runner, by_type)


@HOOKS.register_module()
class OffsetStatsHook(OffsetRecordingHook):
    """A hook that logs the offset statistics of each deformable layer.

    The mean offset, effective dilation and out-of-bounds fraction are measured on one training
    batch every `interval` iterations, and on the last batch.
    """

    def __init__(self, interval: int = 100) -> None:
        super().__init__()
        self.interval = interval

    def get_recording_interval(self, runner: Runner) -> int:
        return self.interval

    def log_offsets(self, runner: Runner, by_type: dict[str, LayerStatistics]) -> None:
        layers = {name: values for group in by_type.values() for name, values in group.items()}
        scalars = {f"offsets/{name}/{k}": v for name in layers for k, v in layers[name].items()}
        runner.visualizer.add_scalars(scalars, step=runner.iter + 1)
        summaries = []
        for layer_type, group in by_type.items():
            rows = list(group.values())
            means = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
            summaries.append(_SUMMARY_FORMATS[layer_type].format(**means))
        runner.logger.info(f"Offsets: {'; '.join(summaries)}", extra=PROGRESS)
        worst_layer = max(layers, key=lambda name: layers[name]["off_map"])
        if (fraction := layers[worst_layer]["off_map"]) > 0.5:
            runner.logger.info(f"{fraction:.0%} of the samples of {worst_layer} are out of bounds.")
