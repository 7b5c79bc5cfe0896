"""Log the final metrics of a run, write them to `metrics.json`, and store them for other hooks."""

from pathlib import Path

from mmdet.registry import HOOKS
from mmengine.dist import broadcast_object_list
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...errors import UserError
from ...evaluation.error_analysis import find_best_threshold
from ...evaluation.result import EvaluationResult, collect_result
from ...resolution.splits import get_split_name
from ...utils.atomic_write import encode_json
from ..work_dir import get_output_location

_RESULT_KEY = "mmdeform/evaluation_result"
_THRESHOLD_KEY = "mmdeform/score_threshold"


def get_evaluation_result(runner: Runner) -> EvaluationResult:
    """Return the final `EvaluationResult` of `runner`, which is empty if no evaluation ran."""
    return runner.message_hub.get_info(_RESULT_KEY) or EvaluationResult()


def get_score_threshold(runner: Runner) -> float | None:
    """Return the best-F1 score threshold of the latest validation of `runner`, or None.

    Before the first validation, the threshold is the value in the loaded checkpoint.
    """
    return runner.message_hub.get_info(_THRESHOLD_KEY)


def set_score_threshold(runner: Runner, threshold: float | None) -> None:
    runner.message_hub.update_info(_THRESHOLD_KEY, threshold, resumed=False)


def _compute_score_threshold(evaluator: Evaluator) -> float | None:
    """Compute the best-F1 threshold from `evaluator` on rank 0, and return it on every rank."""
    details = collect_result(evaluator.metrics, {}, None).detection  # None except on rank 0.
    message = [find_best_threshold(details.images, len(details.classes)) if details else None]
    broadcast_object_list(message)
    return message[0]


@HOOKS.register_module()
class ScoresHook(Hook):
    """A hook that logs and saves the final `EvaluationResult` of a test or a training run.

    The hook also selects the score threshold each time the validation split is evaluated.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._is_training = False
        self._evaluated_iter: int | None = None
        self._metrics: dict[str, float] = {}

    def before_train(self, runner: Runner) -> None:
        self._is_training, self._evaluated_iter = True, None

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self._is_training:  # Otherwise `runner.iter` would build the training loop.
            is_val_split = get_split_name(runner.cfg, "val") == "val"
            threshold = _compute_score_threshold(runner.val_evaluator) if is_val_split else None
            set_score_threshold(runner, threshold)
            self._evaluated_iter, self._metrics = runner.iter, dict(metrics or {})
            if threshold is not None:
                self._metrics["score_threshold"] = threshold

    def after_test_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        threshold = get_score_threshold(runner)
        if get_split_name(runner.cfg, "test") == "val":
            threshold = _compute_score_threshold(runner.test_evaluator)
        if metrics and threshold is not None:
            metrics["score_threshold"] = threshold  # `runner.test()` returns this dict.
        self._metrics = dict(metrics or {})

    def after_train(self, runner: Runner) -> None:
        if runner.val_loop is not None:
            if self._evaluated_iter != runner.iter:
                runner.val_loop.run()
            self._publish_result(runner, runner.val_evaluator, is_training=True)
        self._is_training = False

    def after_test(self, runner: Runner) -> None:
        if not any(getattr(m, "format_only", False) for m in runner.test_evaluator.metrics):
            self._publish_result(runner, runner.test_evaluator, is_training=False)

    def _publish_result(self, runner: Runner, evaluator: Evaluator, is_training: bool) -> None:
        split = get_split_name(runner.cfg, "val" if is_training else "test")
        result = collect_result(evaluator.metrics, self._metrics, split)
        if not result.metrics:
            raise UserError(
                f"The evaluator returned no metric for the {split} split: the split has no "
                "annotations, or the model detected nothing"
            )
        runner.message_hub.update_info(_RESULT_KEY, result, resumed=False)
        if runner.rank == 0:
            runner.logger.info(str(result))
            writer, output_directory = get_output_location(Path(runner.work_dir), is_training)
            content = encode_json(result.metrics, indent=2)
            # Later runs do not replace the copy in `log_dir`.
            for directory in (Path(runner.log_dir), output_directory):
                path = writer.write_default_file(directory / "metrics.json", content)
            runner.logger.info(f"Metrics: {path}")
