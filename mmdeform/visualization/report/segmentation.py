"""The report's segmentation section: the confusion matrix and the worst images."""

import itertools

import numpy as np
from markupsafe import Markup
from matplotlib.patches import Patch
from PIL import Image

from ...analysis.plotting import create_subplots, rasterize_figure, use_plot_style
from ...constants import IGNORE_INDEX
from ...evaluation.result import SegmentationDetails
from ..labels import format_class_label, format_class_legend, format_file_label
from ..predictions import blend_segmentation, get_segmentation_palette
from .confusion import merge_rare_classes, plot_confusion_matrix
from .rendering import render_template
from .thumbnails import get_max_aspect_ratio, plot_thumbnail, read_images

_ERROR_COLOR = 255, 0, 255


@use_plot_style()
def render_segmentation_section(details: SegmentationDetails) -> Markup:
    confusion = merge_rare_classes(details.confusion, details.classes)
    return render_template(
        "segmentation",
        confusion=plot_confusion_matrix(confusion, show_counts=False),
        worst_images=_draw_worst_images(details),
        class_legend=format_class_legend(details.classes),
        data=confusion.to_dict(),
    )


def _draw_worst_images(details: SegmentationDetails) -> Image.Image | None:
    """Return an image of the ground truth, prediction and errors of `details.worst_masks`."""
    if not (entries := list(read_images(details.worst_masks))):
        return None
    height = 3.2 * get_max_aspect_ratio([image for _, image in entries]) + 0.5
    figure, grid = create_subplots(3 * len(entries), 3, 3.3, height)
    palette = get_segmentation_palette(details.classes, has_boxes=False)
    present_values: set[int] = set()
    for (mask, image), row in zip(entries, itertools.batched(grid, 3)):
        # On a grayscale image, the overlays keep the hues of the legend.
        image = image.resize(mask.ground_truth.shape[::-1]).convert("L").convert("RGB")
        titles = f"{format_file_label(str(mask.source['img_path']))}: ground truth", "prediction"
        for axes, labels, title in zip(row, (mask.ground_truth, mask.prediction), titles):
            overlay = image.copy()
            present_values |= blend_segmentation(overlay, labels, [color for _, color in palette])
            plot_thumbnail(axes, overlay, title)
        is_error = (mask.ground_truth != mask.prediction) & (mask.ground_truth != IGNORE_INDEX)
        pixels = np.array(image)
        pixels[is_error] = _ERROR_COLOR
        plot_thumbnail(row[2], Image.fromarray(pixels), f"{mask.error_rate:.1%} misclassified")
    legend = [
        (format_class_label(name, details.classes), color)
        for value, (name, color) in enumerate(palette)
        if value in present_values
    ]
    if IGNORE_INDEX in present_values:
        legend.append(("(ignored)", (255, 255, 255)))
    legend.append(("(misclassified)", _ERROR_COLOR))
    handles = [Patch(fc=f"#{bytes(color).hex()}", ec="gray", label=text) for text, color in legend]
    figure.legend(handles=handles, loc="outside lower center", ncols=6)
    return rasterize_figure(figure)
