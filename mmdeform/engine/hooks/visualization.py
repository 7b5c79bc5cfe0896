"""Save visualizations of a run's predictions."""

import os
from pathlib import Path

import numpy as np
from mmdet.registry import HOOKS
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.runner import BaseLoop, Runner

from ...constants import DEFAULT_SCORE_THRESHOLD
from ...datasets.image_io import read_sample_image
from ...utils.output_files import OutputWriter, UniqueNames
from ...visualization.labels import format_class_legend
from ...visualization.predictions import draw_prediction, encode_jpeg
from ..work_dir import get_output_location
from .common import log_hook_errors
from .metrics import get_score_threshold


@HOOKS.register_module()
class PictureHook(Hook):
    """A hook that renders the predictions of a test, or of a training run's last validation.

    Args:
        out_dir: output directory, absolute or relative to the directory of `metrics.json`.
        score_thr: minimum score of a rendered detection. In a test, the default is the
            checkpoint's score threshold.
        limit: maximum number of images per process.
        draw, test_out_dir, show, wait_time: set by mmdet's `test.py` for `--show-dir` and
            `--show`, if this hook is the config's `default_hooks.visualization`.
    """

    def __init__(
        self,
        out_dir: str = "pictures",
        score_thr: float | None = None,
        limit: int | None = None,
        draw: bool = True,
        test_out_dir: str | None = None,
        show: bool = False,
        wait_time: float = 0,
    ) -> None:
        self.out_dir = os.path.abspath(test_out_dir) if test_out_dir else out_dir
        self.score_thr, self.limit = score_thr, limit if draw else 0
        self.show, self.wait_time = show, wait_time
        self._writer: OutputWriter | None = None  # None outside training and testing.
        self._directory, self._names, self._image_count = Path(), UniqueNames(), 0

    def before_train(self, runner: Runner) -> None:
        self._reset_output(runner, is_training=True)

    def before_test(self, runner: Runner) -> None:
        self._reset_output(runner, is_training=False)

    def _reset_output(self, runner: Runner, is_training: bool) -> None:
        self._writer, directory = get_output_location(Path(runner.work_dir), is_training)
        self._directory, self._names, self._image_count = directory / self.out_dir, UniqueNames(), 0

    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: object, outputs: list, mode: str
    ) -> None:
        if self._writer and mode == "test":
            self._save_images(runner, runner.test_loop, outputs)
        elif self._writer and mode == "val" and runner.iter >= runner.max_iters:
            self._save_images(runner, runner.val_loop, outputs)

    def _save_images(self, runner: Runner, loop: BaseLoop, samples: list[DetDataSample]) -> None:
        assert self._writer is not None
        suffix = f".rank{runner.rank}.jpg" if runner.rank else ".jpg"
        threshold = self.score_thr
        if threshold is None:  # A validation selects its threshold after the images are rendered.
            stored = get_score_threshold(runner) if loop is runner._test_loop else None
            threshold = stored or DEFAULT_SCORE_THRESHOLD
        for sample in samples[: None if self.limit is None else self.limit - self._image_count]:
            with log_hook_errors(self, runner):
                classes = loop.evaluator.dataset_meta["classes"]
                pixels = read_sample_image(sample.metainfo)
                image = draw_prediction(pixels, sample, classes, threshold)
                path = self._directory / (self._names(sample.img_path) + suffix)
                self._writer.write_default_file(path, encode_jpeg(image))
                if not self._image_count and (legend := format_class_legend(classes)):
                    runner.logger.info(legend)
                self._image_count += 1
                if self.show:
                    runner.visualizer.show(np.asarray(image), wait_time=self.wait_time)

    def after_run(self, runner: Runner) -> None:
        if self._writer and self._image_count:
            runner.logger.info(f"Visualizations: {self._directory}")
        self._writer = None
