import json

import pytest

from mmdeform.evaluation.comparison import Comparison, Run, compute_gain

LOW, HIGH = [0.30, 0.31, 0.335], [0.40, 0.402, 0.41]


def compare_aps(baseline, deformable):
    runs = (
        [Run(seed, "val", {"coco/bbox_mAP": ap}, 1, 1, 1) for seed, ap in enumerate(aps)]
        for aps in (baseline, deformable)
    )
    return Comparison(*runs)


def test_margin_matches_t_table():
    """Both variances are 1, so there are 4 degrees of freedom, for which t(0.975) is 2.776."""
    gain = compute_gain([1, 2, 3], [4, 5, 6])
    assert (gain.mean, gain.margin) == pytest.approx((3, 2.776 * (2 / 3) ** 0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("baseline", "deformable", "expected"),
    [
        (LOW, HIGH, "it helps"),
        (HIGH, LOW, "it hurts"),
        (LOW, [0.29, 0.33, 0.34], "within the noise"),
        ([0.5, 0.5], [0.5, 0.5], "± 0.000 (95% interval). That is within the noise"),
        ([0.3, 0.0, 0.3], LOW, "1 of the 6 runs did not learn"),
    ],
)
def test_verdict_follows_confidence_interval(baseline, deformable, expected):
    assert expected in compare_aps(baseline, deformable).format_verdict()


@pytest.mark.parametrize(
    ("baseline", "deformable", "expected"),
    [
        ([0, 0], [0, 0], "Neither model learned"),
        ([0.0010, 0.0011], [0.0040, 0.0041], "Neither model learned"),
        ([0.001], [0.002], "Neither model learned"),
        (LOW[:1], HIGH[:1], "One seed"),
    ],
)
def test_inconclusive_runs_set_within_noise_to_none(baseline, deformable, expected):
    comparison = compare_aps(baseline, deformable)
    assert expected in str(comparison) and "noise" not in str(comparison)
    content = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert content["gains"]["coco/bbox_mAP"]["within_noise"] is None


@pytest.mark.parametrize(
    ("crack_iu", "expected"), [(0, "Neither model"), (0.3, "within the noise")]
)
def test_constant_segmentation_counts_as_not_learned(crack_iu, expected):
    metrics = {"seg/mean_iu": (0.97 + crack_iu) / 2, "seg/iu/road": 0.97, "seg/iu/crack": crack_iu}
    runs = [Run(seed, "val", metrics, 1, 1, 1) for seed in range(2)]
    assert expected in Comparison(runs, runs).format_verdict()
