"""Draw a model's predictions on an image."""

import colorsys
import functools
import io
from collections.abc import Sequence

import numpy as np
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image, ImageDraw, ImageFont

from ..datasets.annotations import Color
from ..datasets.box_masks import BoxMask
from ..datasets.classes import BACKGROUND, add_background_class
from .labels import FONT_PATH, format_class_label

Palette = list[tuple[str, Color]]  # (class name, color). A list, because names can repeat.
_MIN_IMAGE_SIZE = 512  # Smaller images are upscaled, so that labels do not cover the objects.
_ROWS_PER_CHUNK = 256


def get_class_color(label: int) -> Color:
    """Return the RGB color of class `label`, from a palette of 12 hues in 3 shades."""
    hue = (0, 120, 220, 55, 290, 180, 28, 325, 85, 255, 155, 200)[label % 12] / 360
    saturation, value = ((0.9, 1), (0.4, 1), (0.9, 0.7))[(label // 12 + label % 12 // 7) % 3]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def get_segmentation_palette(classes: Sequence[str], has_boxes: bool) -> Palette:
    """Return the (class name, color) of each mask value. The background is black.

    If `has_boxes` is True, a background class is prepended to `classes`.
    """
    names = add_background_class(classes) if has_boxes else classes
    labeled_names = enumerate(names, -1 if names[0] == BACKGROUND else 0)
    return [(name, get_class_color(i) if i >= 0 else (0, 0, 0)) for i, name in labeled_names]


def encode_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def draw_prediction(
    image: np.ndarray,
    sample: DetDataSample,
    classes: Sequence[str],
    score_thr: float = 0.3,
    tile: int | None = None,
    whole_legend: bool = False,
) -> Image.Image:
    """Return the RGB `image` with the masks of `sample`, and its boxes with score >= `score_thr`.

    If `tile` is not None, the font size is computed for an image of at most `tile` pixels. With
    `whole_legend`, the legend also lists absent classes, so that all frames of a video have the
    same size.
    """
    canvas, legend = Image.fromarray(image), []
    if "pred_sem_seg" in sample:
        palette = get_segmentation_palette(classes, "pred_instances" in sample)
        labels = sample.pred_sem_seg.sem_seg[0].cpu().numpy()
        present_values = blend_segmentation(canvas, labels, [color for _, color in palette])
        legend = [
            (format_class_label(name, classes), color)
            for value, (name, color) in enumerate(palette)
            if whole_legend or value in present_values
        ]
    instances = sample.get("pred_instances")
    if instances is not None:
        instances = instances[instances.scores >= score_thr].cpu()
        _blend_instance_masks(canvas, instances)
    if (scale := max(1, _MIN_IMAGE_SIZE / max(canvas.size))) > 1:
        size = round(canvas.width * scale), round(canvas.height * scale)
        canvas = canvas.resize(size, Image.Resampling.BILINEAR)
    if instances is not None:
        font_size = _get_font_size(min(tile or max(canvas.size), max(canvas.size)))
        _draw_boxes(canvas, instances, classes, scale, font_size)
    return _append_legend(canvas, legend) if legend else canvas


def blend_segmentation(
    canvas: Image.Image, labels: np.ndarray, colors: Sequence[Color]
) -> set[int]:
    """Blend `colors[labels]` into `canvas` in place, and return the values present in `labels`.

    Values without a color, such as the ignore index, are white. Rows are processed in chunks to
    limit memory use.
    """
    lookup_table = np.full((256, 3), 255, np.uint8)
    lookup_table[: len(colors)] = colors
    counts = np.zeros(256, int)
    for top in range(0, len(labels), _ROWS_PER_CHUNK):
        chunk = labels[top : top + _ROWS_PER_CHUNK]
        counts += np.bincount(chunk.ravel(), minlength=256)
        pixels = np.asarray(canvas.crop((0, top, canvas.width, top + len(chunk))))
        canvas.paste(Image.fromarray(pixels // 2 + lookup_table[chunk] // 2), (0, top))
    return set(np.flatnonzero(counts).tolist())


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATH, size)


def _get_font_size(image_size: int) -> int:
    return max(12, image_size // 64)


def _blend_instance_masks(canvas: Image.Image, instances: InstanceData) -> None:
    cropped_masks = (BoxMask.from_mask(mask.numpy()) for mask in instances.get("masks", ()))
    for mask, label in zip(instances.get("box_masks", cropped_masks), instances.labels.tolist()):
        if mask.pixels.size:
            alpha = Image.fromarray(mask.pixels.astype(np.uint8) * 128)
            canvas.paste(get_class_color(label), (mask.left, mask.top), alpha)


def _draw_boxes(
    canvas: Image.Image,
    instances: InstanceData,
    classes: Sequence[str],
    scale: float,
    font_size: int,
) -> None:
    """Draw the boxes of `instances`, multiplied by `scale`, with the highest score on top."""
    draw, font = ImageDraw.Draw(canvas), _load_font(font_size)
    for index in instances.scores.argsort().tolist():
        box, label = (instances.bboxes[index] * scale).tolist(), int(instances.labels[index])
        color = get_class_color(label)
        text = f"{format_class_label(classes[label], classes)} {instances.scores[index]:.2f}"
        box[2:] = map(max, box[:2], box[2:])  # Pillow rejects an inverted box.
        draw.rectangle(box, outline=color, width=font_size // 6)
        width, height = draw.textlength(text, font) + 4, font_size + 3
        x, y = max(0, min(box[0], canvas.width - width)), max(0, box[1] - height)
        draw.rectangle((x, y, x + width, y + height), color)
        draw.text((x + 2, y), text, "black", font)


def _append_legend(image: Image.Image, legend: Palette) -> Image.Image:
    """Return `image` with the colors and labels of `legend` drawn below the image."""
    size = _get_font_size(max(image.size))
    x, y, font = size // 2, image.height + size // 2, _load_font(size)
    positions: list[tuple[int, int]] = []
    for label, _ in legend:
        width = round(font.getlength(label)) + 5 * size // 2
        if positions and x + width > image.width:
            x, y = size // 2, y + 3 * size // 2
        positions.append((x, y))
        x += width
    canvas = Image.new("RGB", (image.width, y + 3 * size // 2), "white")
    canvas.paste(image)
    draw = ImageDraw.Draw(canvas)
    for (x, y), (label, color) in zip(positions, legend):
        draw.rectangle((x, y, x + size, y + size), color, outline="black")
        draw.text((x + 4 * size // 3, y - 1), label, "black", font)
    return canvas
