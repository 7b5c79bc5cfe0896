"""Compare the training runs of a deformable model with the runs of its baseline."""

import statistics
import warnings
from typing import NamedTuple

import scipy

from .formatting import METRIC_NAMES, format_table, format_title

_COMPARED_KEYS = """coco/bbox_mAP coco/bbox_mAP_50 coco/bbox_mAP_s coco/bbox_mAP_m coco/bbox_mAP_l
    coco/segm_mAP seg/mean_iu seg/pixel_accuracy pascal_voc/mAP""".split()
_COST_ROWS = dict(
    parameters=("Parameters, millions", 1e-6),
    training_seconds=("Training, minutes", 1 / 60),
    seconds_an_image=("Prediction, ms per image", 1e3),
)
_MIN_LEARNED_VALUE = 0.02  # An AP or IU below this value is at chance level.


class Run(NamedTuple):
    """The metrics and costs of one training run. The field names are the keys of `run.json`."""

    seed: int
    split: str | None
    scores: dict[str, float]
    parameters: int
    training_seconds: float
    seconds_an_image: float


class Gain(NamedTuple):
    mean: float
    margin: float | None  # Half the width of Welch's 95% interval. None with one seed.
    within_noise: bool | None  # None with one seed, or if neither model has learned.


def compute_gain(baseline: list[float], deformable: list[float]) -> Gain:
    """Return `mean(deformable) - mean(baseline)`, with Welch's 95% confidence interval."""
    mean = statistics.mean(deformable) - statistics.mean(baseline)
    if len(baseline) < 2:
        return Gain(mean, None, None)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Constant samples.
        result = scipy.stats.ttest_ind(deformable, baseline, equal_var=False)
        interval = result.confidence_interval()
    # The interval is NaN if neither sample varies.
    margin = float(interval.high - interval.low) / 2 if interval.high > interval.low else 0.0
    return Gain(mean, margin, abs(mean) <= margin)


class Comparison(NamedTuple):
    baseline: list[Run]
    deformable: list[Run]

    @property
    def _metric_keys(self) -> list[str]:
        """The keys of the compared metrics, with the main metric first."""
        runs = self.baseline + self.deformable
        common_keys = [key for key in runs[0].scores if all(key in run.scores for run in runs)]
        return [key for key in _COMPARED_KEYS if key in common_keys] or common_keys

    def _has_learned(self, run: Run) -> bool:
        """Return whether the main metric of `run` is above chance level."""
        if self._metric_keys[0] != "seg/mean_iu":
            return run.scores[self._metric_keys[0]] >= _MIN_LEARNED_VALUE
        # A constant prediction has a high IU for one class, and so a mean IU of up to 0.5.
        ius = [value for key, value in run.scores.items() if key.startswith("seg/iu/")]
        ius = sorted(ius or [run.scores["seg/mean_iu"]])
        return ius[-2:][0] >= _MIN_LEARNED_VALUE

    @property
    def _is_conclusive(self) -> bool:
        return any(map(self._has_learned, self.baseline + self.deformable))

    @property
    def gains(self) -> dict[str, Gain]:
        """The gain of each compared metric, with the main metric first."""
        gains = {
            key: compute_gain(*([run.scores[key] for run in runs] for runs in self))
            for key in self._metric_keys
        }
        if self._is_conclusive:
            return gains
        return {key: gain._replace(within_noise=None) for key, gain in gains.items()}

    def format_verdict(self) -> str:
        """Return the conclusion about the main metric, in one to three sentences."""
        key, gain = next(iter(self.gains.items()))
        name, runs = METRIC_NAMES.get(key, key), self.baseline + self.deformable
        subject = "the IU of all classes but one" if key == "seg/mean_iu" else name
        criterion = f"{subject} is below {_MIN_LEARNED_VALUE}"
        if not self._is_conclusive:
            return (
                f"Neither model learned: {criterion} in every run, so the runs show nothing about "
                "deformation. Train for more --epochs, or check the data and --lr."
            )
        verdict = f"Deformation changes {name} by {gain.mean:+z.3f}"
        if gain.margin is None:
            verdict += ". One seed gives no confidence interval; use --seeds 3."
        else:
            verdict += f" ± {gain.margin:.3f} (95% interval). That is "
            if gain.within_noise:
                verdict += f"within the noise of {len(self.baseline)} seeds."
            else:
                verdict += f"beyond the noise: it {'helps' if gain.mean > 0 else 'hurts'} here."
        if failed_count := sum(not self._has_learned(run) for run in runs):
            verdict += f" {failed_count} of the {len(runs)} runs did not learn: {criterion}."
        return verdict

    def __str__(self) -> str:
        table = [["", "baseline", "deformable", "gain"]]
        for key, gain in self.gains.items():
            means = (_format_mean([run.scores[key] for run in runs]) for runs in self)
            suffix = " (within the noise)" if gain.within_noise else ""
            table.append([METRIC_NAMES.get(key, key), *means, f"{gain.mean:+z.3f}{suffix}"])
        for field, (name, scale) in _COST_ROWS.items():
            baseline, deformable = (
                scale * statistics.median(getattr(run, field) for run in runs) for runs in self
            )
            ratio = f"{deformable / baseline:.2f} times" if baseline else "-"
            table.append([name, f"{baseline:.2f}", f"{deformable:.2f}", ratio])
        title = format_title(f"Mean ± std of {len(self.baseline)} seed(s)", self.baseline[0].split)
        return f"{format_table(title, table)}\n{self.format_verdict()}"

    def to_dict(self) -> dict[str, object]:
        """Return the content of `ablation.json`, in which the key of the baseline is "plain"."""
        return dict(
            verdict=self.format_verdict(),
            gains={key: gain._asdict() for key, gain in self.gains.items()},
            plain=[run._asdict() for run in self.baseline],
            deformable=[run._asdict() for run in self.deformable],
        )


def _format_mean(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{deviation}"
