"""The report's training section: losses, learning rate, offsets and validation metrics by step."""

import math

import numpy as np
from markupsafe import Markup

from ...analysis.plotting import create_subplots, use_plot_style
from ..labels import format_label
from .rendering import render_template

Curves = dict[str, dict[str, list[list[float]]]]  # `curves[plot][name]` lists [step, value] pairs.
_AXIS_LABELS = dict(  # By plot. Checkpoints store these keys.
    losses="loss",
    rates="learning rate",
    conv_offsets="mean tap offset, in feature pixels",
    pool_offsets="mean bin offset / RoI size",
    attention_offsets="mean attention offset, in feature pixels",
    scores="validation metric",
)
_MAX_CURVES_PER_PLOT = 8


@use_plot_style()
def render_training_section(curves: Curves) -> Markup:
    plots = [plot for plot in _AXIS_LABELS if plot in curves]
    column_count = 2 if len(plots) == 4 else min(3, len(plots))
    figure, grid = create_subplots(len(plots), column_count, 3.7, 3.1)
    last_step = max(points[-1][0] for plot in plots for points in curves[plot].values())
    for plot, axes in zip(plots, grid):
        for name in _subsample_names(list(curves[plot])):
            points = np.transpose(curves[plot][name])
            marker = "o" if points.shape[1] < 12 else None
            axes.plot(*points, marker=marker, markersize=4, label=_format_curve_label(name))
        axes.set(xlabel="step", ylabel=_AXIS_LABELS[plot], xlim=(0, 1.03 * last_step))
        axes.set_ylim(0, 1.02 if plot == "scores" else None)
        axes.yaxis.set_major_formatter("{x:g}")  # An exponent above the axis covers the legend.
        axes.legend(fontsize=7, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    is_subsampled = any(len(curves[plot]) > _MAX_CURVES_PER_PLOT for plot in plots)
    return render_template("training", plot=figure, curves=curves, is_subsampled=is_subsampled)


def _subsample_names(names: list[str]) -> list[str]:
    """Return an evenly spaced subset of `names` that includes the first and the last name."""
    step = math.ceil(len(names) / _MAX_CURVES_PER_PLOT)
    return list(dict.fromkeys([*names[::step], names[-1]]))


def _format_curve_label(name: str) -> str:
    name = ".".join(name.removeprefix("roi_head.").split(".")[-3:])
    return "total" if name == "loss" else format_label(name)
