"""Dataset statistics of deformable convolutions by object size (Dai et al. 2017, table 2)."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import scipy
import torch
from torch import Tensor

from .image_view import FieldCache, ImageView

SIZE_GROUPS = "small", "medium", "large", "background", "all"
_COCO_AREA_THRESHOLDS = torch.tensor([32.0**2, 96.0**2])
DilationTable = dict[str, dict[str, dict[str, float]]]


@dataclasses.dataclass
class OffsetStatistics:
    """The effective dilation and the spread of the sampling points on one dataset.

    Attributes:
        dilation: the "mean" and "std" of the effective dilation and the number of "cells", by
            layer and size group. Empty groups are omitted.
        spread_layer: the layer that `spread` describes.
        spread: the number of "objects", their "median_spread" in input pixels, and the "spearman"
            correlation of spread and object size. Empty if the correlation is undefined.
    """

    dilation: DilationTable = dataclasses.field(default_factory=dict)
    spread_layer: str = ""
    spread: dict[str, float] = dataclasses.field(default_factory=dict)


def compute_offset_statistics(views: Iterable[ImageView]) -> OffsetStatistics:
    """Return the effective dilation and the spread of the sampling points over all `views`."""
    result, field_cache = OffsetStatistics(), FieldCache()
    moments: dict[str, Tensor] = {}  # Per size group: the count, the sum and the sum of squares.
    sizes, spreads = [], []
    for view in views:
        view.use_field_cache(field_cache)
        if not view.deformable_layers:
            continue
        for layer in view.deformable_layers:
            dilation = view.samplings[layer].compute_effective_dilation()[0].cpu().double()
            total = moments.setdefault(layer, dilation.new_zeros(len(SIZE_GROUPS) + 1, 3))
            powers = dilation.reshape(-1, 1) ** torch.arange(3)
            total.index_add_(0, _assign_size_groups(view, layer).flatten(), powers)
        layer = result.spread_layer = view.main_layer
        for x1, y1, x2, y2 in view.get_ground_truth()[0].tolist():
            cell = view.field(layer).cell_at((y1 + y2 - 1) / 2, (x1 + x2 - 1) / 2)
            points, _ = view.sampling_points(layer, cell)
            sizes.append(((x2 - x1) * (y2 - y1)) ** 0.5)
            spreads.append(float(points.var(0, correction=0).sum().sqrt()))
    for layer, total in moments.items():
        result.dilation[layer] = {
            group: dict(mean=mean, std=max(0, mean_square - mean**2) ** 0.5, cells=int(count))
            for group, count, (_, mean, mean_square) in zip(
                SIZE_GROUPS, total[:, 0], (total / total[:, :1]).tolist()
            )
            if count
        }
    if len(set(sizes)) > 1 and len(set(spreads)) > 1:
        result.spread = dict(
            objects=len(sizes),
            spearman=float(scipy.stats.spearmanr(sizes, spreads).statistic),
            median_spread=float(np.median(spreads)),
        )
    return result


def _assign_size_groups(view: ImageView, layer: str) -> Tensor:
    """Return the index into `SIZE_GROUPS` of each output cell of `layer`, as [Ho, Wo].

    The smallest ground-truth box that contains the cell's center determines the group. A dataset
    of masks has only the group "all". Cells on padding get the index `len(SIZE_GROUPS)`.
    """
    field = view.field(layer)
    cells = torch.cartesian_prod(*map(torch.arange, field.shape[2:])).view(*field.shape[2:], 2)
    # In box coordinates, pixel i covers [i, i + 1).
    y, x = (field.get_cell_centers(cells) + 0.5).unbind(2)
    default_group = "all" if "seg_map_path" in view.sample else "background"
    groups = torch.full(field.shape[2:], SIZE_GROUPS.index(default_group))
    boxes, areas = view.get_ground_truth()
    for index in areas.argsort(descending=True):
        x1, y1, x2, y2 = boxes[index]
        group = int((areas[index] >= _COCO_AREA_THRESHOLDS).sum())
        groups[(y >= y1) & (y < y2) & (x >= x1) & (x < x2)] = group
    height, width = view.image_size
    return groups.masked_fill_((y >= height) | (x >= width), len(SIZE_GROUPS))
