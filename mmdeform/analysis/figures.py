"""Figures of an `ImageView`: sampling points, effective fields, attention and deformed bins."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from PIL import Image
from torch import Tensor

from .image_view import EffectiveField, ImageView
from .plotting import create_subplots, rasterize_figure, use_plot_style
from .sampling import PoolSampling

Legend = dict[str, Artist]  # Handles by label.
_CELL_COLOR, _BOX_COLOR, _BIN_COLOR = "#00e676", "#40c4ff", "#ff1744"
_POINT_COLORS = ScalarMappable(PowerNorm(0.5, 0, 1), "YlOrRd_r")
_HEATMAP_COLORS = ScalarMappable(PowerNorm(0.5, 0, 1), "inferno")
_MERGE_GRID_SIZE = 56  # Points are merged on a grid of this size, so that markers do not overlap.
_AXES_INCHES = 3.0


class Location(NamedTuple):
    """A cell to visualize, and the (x1, y1, x2, y2) box of the object that contains it."""

    cell: tuple[int, int]
    box: list[float] | None = None


def denormalize_input(view: ImageView) -> np.ndarray:
    """Return the network input of `view` as an RGB uint8 array, without padding."""
    image, preprocessor = view.image[0].float(), getattr(view.model, "data_preprocessor", None)
    if preprocessor is None:
        image = 255 * (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    else:
        image = image * getattr(preprocessor, "std", 1) + getattr(preprocessor, "mean", 0)
        image = image if getattr(preprocessor, "_channel_conversion", False) else image.flip(0)
    height, width = view.image_size
    image = image.expand(3, -1, -1)[:, :height, :width]
    return image.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()


def _create_figure(view: ImageView, row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    height, width = view.image_size
    axes_height = _AXES_INCHES * min(max(height / width, 0.4), 1.5) + 0.35 + 0.5 / row_count
    axes_width = _AXES_INCHES + 0.9 / column_count
    return create_subplots(row_count * column_count, column_count, axes_width, axes_height)


def _plot_image(axes: Axes, image: np.ndarray) -> None:
    """Plot `image` with pixel `i` at coordinate `i`, and disable autoscaling of `axes`."""
    axes.imshow(image.astype(np.uint8))
    axes.autoscale(False)
    axes.set_axis_off()


def _plot_box(axes: Axes, box: Sequence[float], color: str, linewidth: float = 1) -> Patch:
    x1, y1, x2, y2 = box
    corner = x1 - 0.5, y1 - 0.5
    return axes.add_patch(
        Rectangle(corner, x2 - x1, y2 - y1, fill=False, color=color, linewidth=linewidth)
    )


def _plot_marker(axes: Axes, point: Tensor) -> Line2D:
    y, x = point.tolist()
    return axes.plot(x, y, "o", color=_CELL_COLOR, markersize=6, markeredgecolor="black")[0]


def merge_points(points: Tensor, weights: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """Merge the `points` in each grid square of size `spacing` into their weighted mean.

    Return the merged points and the sums of their `weights`, sorted by ascending weight.
    """
    is_valid = (weights > 0) & points.isfinite().all(1)
    points, weights = points[is_valid], weights[is_valid]
    squares, square_indices = (points / spacing).round().unique(dim=0, return_inverse=True)
    totals = weights.new_zeros(len(squares)).index_add_(0, square_indices, weights)
    sums = torch.zeros_like(squares).index_add_(0, square_indices, points * weights[:, None])
    order = totals.argsort()
    return (sums / totals[:, None])[order], totals[order]


def _plot_points(axes: Axes, view: ImageView, points: Tensor, weights: Tensor) -> Line2D:
    """Plot `points` colored by `weights`, and return the legend handle of the points."""
    points, weights = merge_points(points, weights, max(view.image_size) / _MERGE_GRID_SIZE)
    colors = _POINT_COLORS.to_rgba(weights.numpy() / max(weights.tolist(), default=1))
    axes.scatter(points[:, 1], points[:, 0], s=5, c=colors, linewidths=0)
    return Line2D([], [], marker="o", markersize=3, color="#f03b20", linestyle="")


def _plot_location(axes: Axes, view: ImageView, layer: str, location: Location) -> Legend:
    """Plot the theoretical field and sampling points of `location`. Return the legend handles."""
    cell, field = location.cell, view.field(layer, location.cell)
    (top, bottom), (left, right) = (field.get_extents(axis)[cell[axis]].tolist() for axis in (0, 1))
    y, x = np.indices(view.image_size, sparse=True)
    is_inside = (y >= top) & (y <= bottom) & (x >= left) & (x <= right)
    _plot_image(axes, denormalize_input(view) * np.where(is_inside, 0.75, 0.2)[..., None])
    legend: Legend = {}
    if not is_inside.all():
        legend["outside the theoretical field"] = Patch(color="0.1")
    if location.box:
        legend["object"] = _plot_box(axes, location.box, _BOX_COLOR)
    if view.get_layer_chain(layer):
        legend["sampling points"] = _plot_points(axes, view, *view.sampling_points(layer, cell))
    legend["cell"] = _plot_marker(axes, field.get_cell_centers(torch.tensor(cell)))
    return legend


def _plot_effective_field(axes: Axes, view: ImageView, field: EffectiveField) -> None:
    height, width = view.image_size
    heat = (field.heat / field.heat.max().clamp(min=1e-30))[:height, :width]
    heatmap = _HEATMAP_COLORS.to_rgba(heat.numpy(), bytes=True)[..., :3]
    _plot_image(axes, 0.25 * denormalize_input(view) + 0.75 * heatmap)
    areas = " / ".join(f"{area:,}" for area in field.areas.values())
    axes.set_title(f"50 / 90 / 99% in {areas} px" if field.heat.any() else "zero gradient", size=9)


def _render_figure(
    figure: Figure, legend: Legend, point_axes: Sequence[Axes] = (), field_axes: Sequence[Axes] = ()
) -> Image.Image:
    """Add `legend` and the color bars of `point_axes` and `field_axes`, and rasterize `figure`."""
    if point_axes and "sampling points" in legend:
        figure.colorbar(_POINT_COLORS, ax=point_axes, label="weight / maximum", shrink=0.85)
    if field_axes:
        figure.colorbar(_HEATMAP_COLORS, ax=field_axes, label="gradient / maximum", shrink=0.85)
    if legend:
        column_count = 4 if figure.get_figwidth() > 2 * _AXES_INCHES else 2
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=column_count)
    return rasterize_figure(figure)


@use_plot_style()
def draw_sampling_points(view: ImageView, layer: str, cell: tuple[int, int]) -> Image.Image:
    """Return an image of the sampling points and the theoretical field of `cell` in `layer`."""
    figure, row = _create_figure(view, 1, 1)
    return _render_figure(figure, _plot_location(row[0], view, layer, Location(cell)), row)


@use_plot_style()
def draw_effective_field(view: ImageView, field: EffectiveField) -> Image.Image:
    """Return an image of `field` as a heatmap over the input of `view`."""
    figure, row = _create_figure(view, 1, 1)
    _plot_effective_field(row[0], view, field)
    return _render_figure(figure, {}, field_axes=row)


def select_locations(view: ImageView, layer: str, boxes: Tensor) -> dict[str, Location]:
    """Return cells of `layer` on the background and in the smallest and largest box of `boxes`."""
    field, (height, width) = view.field(layer), view.image_size
    assert field.stride
    cells = torch.cartesian_prod(*map(torch.arange, field.shape[2:]))
    centers, boxes = field.get_cell_centers(cells) + 0.5, boxes.detach().float().cpu()
    low, high = boxes[:, None, :2].flip(2), boxes[:, None, 2:].flip(2)
    box_distances = torch.maximum(low - centers, centers - high).amax(2)  # Negative inside a box.
    border_distances = torch.minimum(centers, torch.tensor([height, width]) - centers).amin(1)
    locations = {}
    if len(boxes):
        clearances = box_distances.amin(0)
        best = int(torch.minimum(clearances, 2 * border_distances).argmax())
        if clearances[best] >= max(field.stride) and border_distances[best] > 0:
            locations["background"] = Location(tuple(cells[best].tolist()))
    objects = []
    for index in (high - low).prod(2)[:, 0].argsort().tolist():
        nearest = int((centers - (low + high)[index] / 2).norm(dim=1).argmin())
        if box_distances[index, nearest] < 0:
            objects.append(Location(tuple(cells[nearest].tolist()), boxes[index].tolist()))
    if len(objects) > 1 and objects[0].cell != objects[-1].cell:
        locations.update({"smallest object": objects[0], "largest object": objects[-1]})
    elif objects:
        locations["object"] = objects[-1]
    return locations or {"image center": Location(field.cell_at(height / 2, width / 2))}


@use_plot_style()
def draw_fields(view: ImageView, boxes: Tensor, layer: str | None = None) -> Image.Image:
    """Return an image of the sampling points (top) and effective fields (bottom) of `layer`.

    `select_locations` selects the plotted cells from `boxes`.
    """
    layer = layer or view.main_layer
    locations = select_locations(view, layer, boxes)
    figure, grid = _create_figure(view, 2, len(locations))
    top_row, bottom_row = grid[: len(locations)], grid[len(locations) :]
    legend: Legend = {}
    for (title, location), top, bottom in zip(locations.items(), top_row, bottom_row):
        legend.update(_plot_location(top, view, layer, location))
        top.set_title(title)
        _plot_effective_field(bottom, view, view.effective_field(layer, location.cell))
    return _render_figure(figure, legend, top_row, bottom_row)


@use_plot_style()
def draw_attention(view: ImageView, boxes: Tensor) -> Image.Image:
    """Return an image of the sampling points of the first and last attention layers of `view`.

    The plotted query is the query nearest to the center of the largest box in `boxes`.
    """
    box = max(boxes.tolist(), key=lambda b: (b[2] - b[0]) * (b[3] - b[1]), default=None)
    x1, y1, x2, y2 = box or (0, 0, *view.image_size[::-1])
    layers = list(view.attentions)
    figure, row = _create_figure(view, 1, 2)
    legend: Legend = {}
    for axes, layer in zip(row, (layers[0], layers[-1])):
        reference, points, weights = view.attention_points(layer, (y1 + y2) / 2, (x1 + x2) / 2)
        _plot_image(axes, 0.75 * denormalize_input(view))
        if box:
            legend["object"] = _plot_box(axes, box, _BOX_COLOR)
        legend["sampling points"] = _plot_points(axes, view, points, weights)
        legend["query"] = _plot_marker(axes, reference)
        axes.set_title(".".join(layer.split(".")[-4:]), size=9)
    return _render_figure(figure, legend, row)


def _plot_bins(axes: Axes, view: ImageView, pool: PoolSampling) -> Legend:
    """Plot the first RoI of `pool` and its bins, zoomed in. Return the legend handles."""
    box = pool.rois[0, 1:].cpu()
    _plot_image(axes, denormalize_input(view))
    half_size = (box[2:] - box[:2]) / torch.tensor(pool.offset.shape[2:]).flip(0) / 2
    regular, deformed = (pool.compute_bin_centers(d)[0, 0].flip(1).cpu() for d in (False, True))
    legend: Legend = {}
    for center in deformed:
        corners = torch.cat([center - half_size, center + half_size]).tolist()
        legend["deformed bins"] = _plot_box(axes, corners, _BIN_COLOR, 0.7)
    legend["detection"] = _plot_box(axes, box.tolist(), _BOX_COLOR, 1.5)
    segments = torch.stack([regular, deformed]).numpy() - 0.5
    legend["bin offsets"] = axes.plot(segments[..., 0], segments[..., 1], color=_CELL_COLOR)[0]
    x, y = ((box[:2] + box[2:]) / 2).tolist()
    radius = 0.8 * max(*(box[2:] - box[:2]).tolist(), *pool.offset.shape[2:])
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    axes.set_xlim(max(left, x - radius), min(right, x + radius))
    axes.set_ylim(min(bottom, y + radius), max(top, y - radius))
    return legend


def _plot_score_maps(figure: Figure, axes: Axes, score_maps: Tensor) -> None:
    """Plot `score_maps` [bin rows, bin columns, H, W] as a grid with one tile per bin."""
    tiles = torch.nn.functional.pad(score_maps.float(), (0, 1, 0, 1), value=math.nan)
    mosaic = tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)[:-1, :-1].numpy()
    figure.colorbar(axes.imshow(mosaic, interpolation="nearest"), label="logit", shrink=0.85)
    axes.set_axis_off()
    axes.set_title("score maps of the class, by bin", size=9)


@use_plot_style()
def draw_detection(view: ImageView, index: int) -> Image.Image:
    """Return an image of the effective field, bins and score maps of `view.detections[index]`."""
    pools, score_maps = view.moved_bins(index), view.score_maps(int(view.detections.labels[index]))
    figure, row = _create_figure(view, 1, 1 + len(pools) + (score_maps is not None))
    _plot_effective_field(row[0], view, view.detection_field(index))
    box = view.detections.bboxes[index].tolist()
    legend: Legend = dict(detection=_plot_box(row[0], box, _BOX_COLOR))
    for axes, (name, pool) in zip(row[1:], pools.items()):
        legend.update(_plot_bins(axes, view, pool))
        axes.set_title(f"bins of {'.'.join(name.split('.')[-2:])}", size=9)
    if score_maps is not None:
        _plot_score_maps(figure, row[-1], score_maps)
    return _render_figure(figure, legend, field_axes=row[:1])
