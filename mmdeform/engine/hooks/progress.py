"""Show progress bars when standard output is a terminal."""

import sys

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from ...evaluation.formatting import METRIC_NAMES

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_LOSS_WINDOW_SIZE = 50


def _create_progress_bar(runner: Runner, description: str, total: int, initial: int = 0) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        file=sys.stdout,
        disable=runner.rank != 0 or not sys.stdout.isatty(),
        bar_format=_BAR_FORMAT,
        dynamic_ncols=True,
        leave=False,
        smoothing=0.05,
    )


@HOOKS.register_module()
class ProgressHook(Hook):
    """A hook that updates the progress bars, and logs each validation except the last."""

    def __init__(self) -> None:
        self._training_bar: tqdm | None = None
        self._evaluation_bar: tqdm | None = None

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict | None = None
    ) -> None:
        if self._training_bar is None:  # Created late, because the first step may compile kernels.
            self._training_bar = _create_progress_bar(
                runner, "Training", runner.max_iters, runner.iter + 1
            )
        else:
            self._training_bar.update()
        if (losses := runner.message_hub.log_scalars.get("train/loss")) is not None:
            status = f"epoch {runner.epoch + 1}, loss {losses.mean(_LOSS_WINDOW_SIZE):.3f}"
            self._training_bar.set_postfix_str(status, refresh=batch_idx == 0)
        if self.is_last_train_iter(runner):
            self._training_bar.close()

    def before_val_epoch(self, runner: Runner) -> None:
        self._evaluation_bar = _create_progress_bar(
            runner, "Validating", len(runner.val_dataloader)
        )

    def before_test_epoch(self, runner: Runner) -> None:
        self._evaluation_bar = _create_progress_bar(runner, "Testing", len(runner.test_dataloader))

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        assert self._evaluation_bar is not None
        self._evaluation_bar.update()
        if batch_idx + 1 == self._evaluation_bar.total:
            self._evaluation_bar.close()

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self._training_bar is None or runner.iter >= runner.max_iters:
            return
        metrics = metrics or {}
        keys = [key for key in METRIC_NAMES if metrics.get(key, -1) >= 0][:2]
        summary = ", ".join(f"{METRIC_NAMES[key]} {metrics[key]:.3f}" for key in keys)
        runner.logger.info(f"Validation after {runner.iter} steps: {summary or 'see the log file'}")

    def close(self) -> None:
        """Close both progress bars."""
        for bar in (self._training_bar, self._evaluation_bar):
            if bar is not None:
                bar.close()
        self._training_bar = self._evaluation_bar = None
