"""The confusion matrix figure, for boxes or for pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ...analysis.plotting import create_subplots, use_plot_style
from ..labels import format_label

MAX_CLASSES = 25


class ConfusionMatrix(NamedTuple):
    counts: np.ndarray  # [classes, predicted classes]
    classes: list[str]
    predicted_classes: list[str]

    def to_dict(self) -> dict[str, object]:
        return dict(self._asdict(), counts=self.counts.tolist())


def select_frequent_classes(counts: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` largest `counts`, in ascending order."""
    return np.sort(np.argsort(-counts, kind="stable")[:max_count])


def merge_rare_classes(counts: np.ndarray, classes: Sequence[str]) -> ConfusionMatrix:
    """Return the confusion matrix `counts` with the rarest `classes` merged into one class.

    At most `MAX_CLASSES` classes remain. If `len(counts) > len(classes)`, the last row and column
    are the background. Confusions among the merged classes get a separate column, so the diagonal
    counts only correct predictions.
    """
    background = ["(background)"] * (len(counts) - len(classes))
    if len(classes) <= MAX_CLASSES:
        return ConfusionMatrix(counts, [*classes, *background], [*classes, *background])
    frequent = select_frequent_classes(counts[: len(classes)].sum(1), MAX_CLASSES - 1)
    rare_index = len(frequent)
    groups = np.full(len(counts), rare_index)
    groups[frequent], groups[len(classes) :] = range(rare_index), rare_index + 1
    merged = np.zeros((groups.max() + 1,) * 2, counts.dtype)
    np.add.at(merged, np.ix_(groups, groups), counts)
    merged = np.insert(merged, rare_index, 0, axis=1)
    correct_count = counts.diagonal()[groups == rare_index].sum()
    merged[rare_index, rare_index : rare_index + 2] += correct_count, -correct_count
    names = [classes[index] for index in frequent]
    predicted_names = [*names, "(others, correct)", "(others, incorrect)", *background]
    return ConfusionMatrix(merged, [*names, "(others)", *background], predicted_names)


@use_plot_style()
def plot_confusion_matrix(matrix: ConfusionMatrix, show_counts: bool) -> Figure:
    """Return a heatmap of the row fractions of `matrix`, annotated with counts or percentages."""
    counts, (row_count, column_count) = matrix.counts, matrix.counts.shape
    row_labels = [format_label(name) for name in matrix.classes]
    column_labels = [format_label(name) for name in matrix.predicted_classes]
    margin = 2 + 0.06 * max(map(len, column_labels))
    width, height = margin + 1 + 0.36 * column_count, margin + 0.36 * row_count
    figure, (axes,) = create_subplots(1, 1, width, height)
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    mesh = axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts if show_counts else fractions >= 0.005):
        text = f"{counts[row, column]:,}" if show_counts else f"{fractions[row, column]:.0%}"
        color = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, size=8)
    column_centers = np.arange(column_count) + 0.5
    axes.set_xticks(column_centers, column_labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(row_count) + 0.5, row_labels)
    axes.set(xlabel="prediction", ylabel="ground truth", ylim=(row_count, 0), aspect="equal")
    figure.colorbar(mesh, label="fraction of the row", shrink=0.8)
    return figure
