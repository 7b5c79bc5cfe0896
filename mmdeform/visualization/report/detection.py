"""The report's detection section: precision and recall, the confusion matrix, the worst images."""

import itertools
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from PIL import Image

from ...analysis.plotting import create_subplots, rasterize_figure, use_plot_style
from ...evaluation.error_analysis import DetectionErrors, ImageMatches, analyze_detection_errors
from ...evaluation.result import DetectionDetails
from ..labels import format_class_label, format_class_legend, format_file_label, format_label
from .confusion import merge_rare_classes, plot_confusion_matrix, select_frequent_classes
from .rendering import render_template
from .thumbnails import get_max_aspect_ratio, plot_thumbnail, read_images

_MAX_CURVES, _CURVES_PER_PLOT = 90, 10
_MAX_LABELED_ERRORS = 12  # More labels than this would cover the image.
_BOX_STYLES = dict(  # By field of `ImageMatches`: the legend label, the color and the line style.
    matched_objects=("detected object", "#00e676", "--"),
    true_positives=("true positive", "#2196f3", "-"),
    false_negatives=("false negative", "#ffc400", "--"),
    false_positives=("false positive", "#ff6e7f", "-"),
)


@use_plot_style()
def render_detection_section(details: DetectionDetails) -> Markup:
    classes = details.classes
    errors = analyze_detection_errors(details.images, len(classes))
    object_counts = errors.confusion[:-1].sum(1)
    labels = [i for i in select_frequent_classes(object_counts, _MAX_CURVES) if object_counts[i]]
    confusion = merge_rare_classes(errors.confusion, classes)
    data = dict(
        best_f1=errors.best._asdict(),
        confusion=confusion.to_dict(),
        precision_at_101_recalls={classes[i]: errors.precision[i].tolist() for i in labels},
    )
    return render_template(
        "detection",
        best=errors.best,
        curves=_plot_curves(errors, classes, labels),
        shows_all_classes=len(labels) == np.count_nonzero(object_counts),
        confusion=plot_confusion_matrix(confusion, show_counts=True),
        worst_images=_draw_worst_images(errors.worst_images, classes),
        class_legend=format_class_legend(classes),
        data=data,
    )


def _plot_curves(errors: DetectionErrors, classes: Sequence[str], labels: list[int]) -> Figure:
    """Plot the precision-recall curves of `labels`, then F1, precision and recall by threshold."""
    batches = list(itertools.batched(labels, _CURVES_PER_PLOT))
    figure, grid = create_subplots(len(batches) + 1, 2, 5.4, 3.1)
    for batch, axes in zip(batches, grid):
        for label in batch:
            precision = errors.precision[label]
            text = f"{format_label(classes[label])}: {precision.mean():.3f}"
            axes.plot(np.linspace(0, 1, len(precision)), precision, label=text)
        axes.set(xlabel="recall", ylabel="precision")
    thresholds, *curves = errors.threshold_curve
    for name, values in zip(("F1", "precision", "recall"), curves):
        grid[-1].plot(thresholds, values, label=name)
    if errors.best.f1:
        grid[-1].axvline(errors.best.threshold, color="gray", linestyle=":", label="best F1")
    grid[-1].set(xlabel="score threshold")
    for axes in grid:
        title = None if axes is grid[-1] else "class: AP50"
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.legend(title=title, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return figure


def _draw_worst_images(worst: list[ImageMatches], classes: Sequence[str]) -> Image.Image | None:
    if not (entries := list(read_images(worst))):
        return None
    column_count = min(3, len(entries))
    height = 3.3 * get_max_aspect_ratio([image for _, image in entries]) + 0.7
    figure, grid = create_subplots(len(entries), column_count, 3.4, height)
    for (matches, image), axes in zip(entries, grid):
        name = format_file_label(str(matches.source["img_path"]))
        counts = f"{len(matches.false_negatives)} FN, {len(matches.false_positives)} FP"
        plot_thumbnail(axes, image, f"{name}\n{counts}")
        _plot_matches(axes, matches, classes)
    handles = [Line2D([], [], label=label, c=c, ls=ls) for label, c, ls in _BOX_STYLES.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4 if column_count > 1 else 2)
    return rasterize_figure(figure)


def _plot_matches(axes: Axes, matches: ImageMatches, classes: Sequence[str]) -> None:
    """Plot the boxes of `matches`. Label errors if there are at most `_MAX_LABELED_ERRORS`."""
    for field, (_, color, style) in _BOX_STYLES.items():
        for (x1, y1, x2, y2), label, score in getattr(matches, field):
            box = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, lw=1.2, color=color, ls=style)
            axes.add_patch(box)
            if field.startswith("false") and matches.error_count <= _MAX_LABELED_ERRORS:
                text, y, alignment = format_class_label(classes[label], classes), y2, "bottom"
                if score is not None:
                    text, y, alignment = f"{text} {score:.2f}", y1, "top"
                background = dict(facecolor=color, edgecolor="none", pad=1, alpha=0.85)
                axes.text(
                    max(x1, 0), y, text, size=6.5, va=alignment, bbox=background, clip_on=True
                )
