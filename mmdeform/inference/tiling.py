"""Split a large image into overlapping tiles, and merge the predictions of the tiles."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData, PixelData
from torch import Tensor
from torchvision.ops import box_area, box_iou

from ..datasets.box_masks import BoxMask

_MATCH_THRESHOLD = 0.5  # For the IoU of two boxes, and for the covered fraction of one box.
_EDGE_MARGIN = 0.02  # A box side within this fraction of the tile size is on the tile's edge.
_MIN_SCORE_RATIO = 0.5  # The minimum score ratio of two detections of the same object.
_CLIPPED_SCORE_WEIGHT = 0.5  # Prioritizes the detections of tiles that contain a complete object.


class TileRange(NamedTuple):
    """A tile's pixel range [`start`, `stop`) on one axis.

    The pixels in [`core_start`, `core_stop`) are closer to the center of this tile than to the
    center of any other tile.
    """

    start: int
    stop: int
    core_start: int
    core_stop: int


class Tile(NamedTuple):
    y: TileRange
    x: TileRange

    @property
    def box(self) -> Tensor:
        return torch.tensor([self.x.start, self.y.start, self.x.stop, self.y.stop]).float()

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        return image[self.y.start : self.y.stop, self.x.start : self.x.stop]

    def intersects(self, other: "Tile") -> bool:
        return all(a.start < b.stop and b.start < a.stop for a, b in zip(self, other))

    def is_adjacent(self, other: "Tile") -> bool:
        """Return whether `other` is one of the 8 neighbors of this tile in the grid."""
        return all(
            a.core_start <= b.core_stop and b.core_start <= a.core_stop for a, b in zip(self, other)
        )


def _compute_ranges(length: int, tile_size: int, overlap: float) -> list[TileRange]:
    tile_size = min(tile_size, length)
    tile_count = 1 + math.ceil((length - tile_size) / max(1, tile_size * (1 - overlap)))
    starts = np.linspace(0, length - tile_size, tile_count).round().astype(int).tolist()
    midpoints = ((a + b + tile_size) // 2 for a, b in itertools.pairwise(starts))
    cores = itertools.pairwise([0, *midpoints, length])
    return [TileRange(start, start + tile_size, *core) for start, core in zip(starts, cores)]


def compute_tiles(height: int, width: int, tile_size: int, overlap: float) -> list[Tile]:
    """Return equally sized tiles that cover a `height` × `width` image, in row-major order.

    Adjacent tiles overlap by at least `overlap * tile_size` pixels.
    """
    ranges = (_compute_ranges(length, tile_size, overlap) for length in (height, width))
    return [Tile(y, x) for y, x in itertools.product(*ranges)]


@dataclasses.dataclass
class _Detection:
    """A detection from one tile, in image coordinates.

    `matches`, `duplicates` and `fragments` refer to detections from other tiles, by their index in
    `TileMerger._detections`.
    """

    tile: Tile
    box: list[float]
    score: float
    label: int
    is_clipped: list[bool]  # For x1, y1, x2, y2: whether the object may continue in another tile.
    fills_tile: bool
    mask: BoxMask | None
    # (cost, index) of each detection that may be the same object in an adjacent tile.
    matches: list[tuple[float, int]] = dataclasses.field(default_factory=list)
    duplicates: list[int] = dataclasses.field(default_factory=list)  # Nearly identical boxes.
    fragments: list[int] = dataclasses.field(default_factory=list)  # Clipped parts of this box.


class _TileBoxes(NamedTuple):
    """The detections of one tile as tensors, with one row per detection.

    `first_index` is the index of the first row in `TileMerger._detections`.
    """

    tile: Tile
    first_index: int
    boxes: Tensor  # [count, 4]
    scores: Tensor
    labels: Tensor
    is_on_edge: Tensor  # [count, 4]
    is_clipped: Tensor  # [count, 4]: the box side is on a tile edge inside the image.


class TileMerger:
    """An accumulator that merges the results of an image's tiles into one result.

    Tiles must be added in row-major order. An object is a connected group of matching detections,
    with at most one detection from each tile.
    """

    def __init__(self, height: int, width: int, min_score: float) -> None:
        self.shape, self.min_score = (height, width), min_score
        self._segmentation: np.ndarray | None = None
        self._has_boxes = self._has_masks = False
        self._detections: list[_Detection] = []
        self._recent_tiles: list[_TileBoxes] = []  # Tiles that may touch a later tile.

    def add_result(self, tile: Tile, result: DetDataSample) -> None:
        if "pred_sem_seg" in result:
            self._add_segmentation(tile, result.pred_sem_seg.sem_seg[0].numpy())
        if "pred_instances" in result:
            instances = result.pred_instances
            self._has_boxes, self._has_masks = True, self._has_masks or "masks" in instances
            self._add_instances(tile, instances[instances.scores >= self.min_score])

    def merge_results(self) -> DetDataSample:
        """Return the image's result. Instance masks are `BoxMask` objects in `box_masks`."""
        result = DetDataSample(metainfo=dict(ori_shape=self.shape))
        if self._segmentation is not None:
            result.pred_sem_seg = PixelData(sem_seg=torch.from_numpy(self._segmentation)[None])
        if self._has_boxes:
            objects = sorted(self._merge_detections(), key=lambda detection: -detection.score)
            result.pred_instances = InstanceData(
                bboxes=torch.tensor([detection.box for detection in objects]).reshape(-1, 4),
                scores=torch.tensor([detection.score for detection in objects]),
                labels=torch.tensor([detection.label for detection in objects], dtype=torch.long),
            )
            if self._has_masks:
                masks = [detection.mask for detection in objects]
                result.pred_instances.box_masks = np.array(masks, object)
        return result

    def _add_segmentation(self, tile: Tile, labels: np.ndarray) -> None:
        if self._segmentation is None:
            self._segmentation = np.zeros(self.shape, labels.dtype)
        in_image = tuple(slice(axis.core_start, axis.core_stop) for axis in tile)
        in_tile = tuple(slice(a.core_start - a.start, a.core_stop - a.start) for a in tile)
        self._segmentation[in_image] = labels[in_tile]

    def _add_instances(self, tile: Tile, instances: InstanceData) -> None:
        if not len(instances):
            return
        boxes = instances.bboxes.float() + tile.box[:2].repeat(2)
        is_on_edge = (boxes - tile.box).abs() <= _get_edge_margin(tile)
        is_clipped = is_on_edge & (tile.box != torch.tensor([0, 0, *self.shape[::-1]]))
        scores, labels, first_index = instances.scores, instances.labels, len(self._detections)
        masks: list[BoxMask | None] = [None] * len(boxes)
        if "masks" in instances:
            origin = tile.y.start, tile.x.start
            masks = [BoxMask.from_mask(mask, *origin) for mask in instances.masks.numpy()]
        columns = boxes, scores, labels, is_clipped, is_on_edge.all(1)
        rows = zip(*(column.tolist() for column in columns), masks)
        self._detections += [_Detection(tile, *row) for row in rows]
        current = _TileBoxes(tile, first_index, boxes, scores, labels, is_on_edge, is_clipped)
        self._recent_tiles = [t for t in self._recent_tiles if t.tile.y.stop >= tile.y.start]
        for other in self._recent_tiles:
            if tile.is_adjacent(other.tile) or tile.intersects(other.tile):
                self._compare_tiles(current, other)
        self._recent_tiles.append(current)

    def _compare_tiles(self, a: _TileBoxes, b: _TileBoxes) -> None:
        """Record the matches, duplicates and fragments between the detections of `a` and `b`."""
        is_same_class = a.labels[:, None] == b.labels
        iou = box_iou(a.boxes, b.boxes)
        if not iou.any() and not a.tile.is_adjacent(b.tile):
            return
        intersection = iou / (1 + iou) * (box_area(a.boxes)[:, None] + box_area(b.boxes))
        shared_iou, cost = torch.zeros_like(iou), torch.full_like(iou, math.inf)
        if a.tile.is_adjacent(b.tile):
            shared_iou = _compute_shared_iou(a, b) * is_same_class
            cost = _compute_match_cost(a, b, shared_iou)
        relations = intersection, iou * is_same_class, shared_iou, cost
        self._record_relations(a, b, *relations)
        self._record_relations(b, a, *(matrix.T for matrix in relations))

    def _record_relations(
        self,
        source: _TileBoxes,
        target: _TileBoxes,
        intersection: Tensor,
        iou: Tensor,
        shared_iou: Tensor,
        cost: Tensor,
    ) -> None:
        """Append indices of `target` detections to the lists of the related `source` detections.

        Each matrix has one row per `source` detection and one column per `target` detection.
        """

        def find_pairs(mask: Tensor) -> Iterator[tuple[_Detection, int]]:
            for row, column in mask.nonzero().tolist():
                yield self._detections[source.first_index + row], target.first_index + column

        # The class is ignored here, because a clipped object is often misclassified.
        is_covered = intersection > _MATCH_THRESHOLD * box_area(target.boxes)
        is_covered &= ~source.is_clipped.any(1, keepdim=True)
        is_fragment = (is_covered | (shared_iou > _MATCH_THRESHOLD)) & target.is_clipped.any(1)
        for detection, index in find_pairs(is_fragment):
            detection.fragments.append(index)
        for detection, index in find_pairs(iou > _MATCH_THRESHOLD):
            detection.duplicates.append(index)
        is_match = cost < math.inf
        for (detection, index), match_cost in zip(find_pairs(is_match), cost[is_match].tolist()):
            detection.matches.append((match_cost, index))

    def _merge_detections(self) -> list[_Detection]:
        def get_priority(index: int) -> tuple[bool, float]:
            detection = self._detections[index]
            weight = _CLIPPED_SCORE_WEIGHT if any(detection.is_clipped) else 1
            # A box that fills its tile does not identify an object, so it starts a group last.
            return detection.fills_tile, -weight * detection.score

        objects = []
        assigned: set[int] = set()
        fragments: set[int] = set()
        for seed in sorted(range(len(self._detections)), key=get_priority):
            if seed in assigned:
                continue
            group = self._build_match_group(seed, assigned)
            members = [self._detections[index] for index in group.values()]
            merged = _merge_group(members)
            if seed in fragments and any(merged.is_clipped):
                assigned.add(seed)
                continue
            objects.append(merged)
            assigned.update(group.values())
            for member in members:
                assigned.update(
                    self._filter_redundant_indices(member.duplicates, group, merged.label)
                )
                fragments.update(
                    self._filter_redundant_indices(member.fragments, group, merged.label)
                )
        return objects

    def _filter_redundant_indices(
        self, indices: list[int], group: dict[Tile, int], label: int
    ) -> list[int]:
        """Return the `indices` of the detections that are redundant with the object `group`.

        A detection of class `label` from a tile in `group` is not redundant, because the NMS of
        that tile kept it as a separate object.
        """
        detections = self._detections
        return [
            i for i in indices if detections[i].tile not in group or detections[i].label != label
        ]

    def _build_match_group(self, seed: int, assigned: set[int]) -> dict[Tile, int]:
        """Return the indices, keyed by tile, of the detections of the same object as `seed`.

        Matches are added in order of increasing cost. The indices in `assigned` are skipped.
        """
        group: dict[Tile, int] = {}
        min_score, queue = _MIN_SCORE_RATIO * self._detections[seed].score, [(0.0, seed)]
        while queue:
            index = heapq.heappop(queue)[1]
            detection = self._detections[index]
            if index in assigned or detection.tile in group or detection.score < min_score:
                continue
            group[detection.tile] = index
            for match in detection.matches:
                heapq.heappush(queue, match)
        return group


def _get_edge_margin(tile: Tile) -> float:
    return _EDGE_MARGIN * max(axis.stop - axis.start for axis in tile)


def _compute_shared_iou(a: _TileBoxes, b: _TileBoxes) -> Tensor:
    """Return the pairwise IoU of `a.boxes` and `b.boxes` within the intersection of the tiles.

    On an axis where the intersection is thin or empty, the intersection is padded and the clipped
    box sides are extended.
    """
    margin = _get_edge_margin(a.tile)
    start, stop = a.tile.box.maximum(b.tile.box)[:2], a.tile.box.minimum(b.tile.box)[2:]
    padding = margin * (stop - start < 4 * margin)
    extension = 2 * torch.cat([-padding, padding])
    bounds = (start - padding).repeat(2), (stop + padding).repeat(2)
    boxes = ((tile.boxes + extension * tile.is_clipped).clamp(*bounds) for tile in (a, b))
    return box_iou(*boxes).nan_to_num()


def _compute_match_cost(a: _TileBoxes, b: _TileBoxes, shared_iou: Tensor) -> Tensor:
    """Return the pairwise cost of assigning detections of `a` and `b` to the same object.

    The cost is infinite for a pair that does not match.
    """
    score_ratio = a.scores[:, None] / b.scores
    iou = shared_iou.where(score_ratio.minimum(1 / score_ratio) >= _MIN_SCORE_RATIO, 0)
    is_mutual_best = (iou == iou.amax(0)) & (iou == iou.amax(1, keepdim=True))
    # Overlapping objects have identical boxes where both fill the intersection of the tiles. So
    # a match costs least if both tiles contain the same box side, which is on the object boundary.
    # Other matches are in the object's interior, and their cost increases with each visible side.
    is_visible_a, is_visible_b = ~a.is_on_edge[:, None], ~b.is_on_edge
    has_common_side = (is_visible_a & is_visible_b).any(2)
    penalty = (1 + is_visible_a.sum(2) + is_visible_b.sum(1)) * ~has_common_side
    is_match = (iou > _MATCH_THRESHOLD) & (is_mutual_best | ~has_common_side)
    return (1 - iou + penalty).where(is_match, math.inf)


def _merge_group(members: list[_Detection]) -> _Detection:
    """Return a copy of `members[0]`, extended to the union of `members` if its box is clipped."""
    merged = dataclasses.replace(members[0])
    for member in members[1:] if any(merged.is_clipped) else ():
        start, stop = map(min, merged.box, member.box), map(max, merged.box, member.box)
        merged.box = [*start][:2] + [*stop][2:]
        merged.is_clipped = [a and b for a, b in zip(merged.is_clipped, member.is_clipped)]
        if merged.mask and member.mask:
            merged.mask = merged.mask.union(member.mask)
    return merged
