"""Top-k and NMS on batches, with constant output shapes. A negative score marks an invalid box."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..config.traversal import ConfigNode
from ..errors import UserError
from . import soft_nms

INVALID_SCORE, _PADDING_SCORE = -2.0, -1.0
_NMS_OPTIONS = {"type", "iou_threshold", "class_agnostic", "split_thr", "_scope_"}
_NO_OP_NMS_VALUES = dict(offset=0, score_threshold=0, max_num=-1)
# OpenVINO also suppresses a box whose IoU equals the threshold, unlike torch and ONNX Runtime.
_IOU_MARGIN = 1e-6


def uses_soft_nms(cfg: ConfigNode) -> bool:
    return cfg["nms"].get("type") == "soft_nms"


def validate_test_cfg(
    cfg: ConfigNode, path: str, *, has_top_k: bool, allows_soft_nms: bool = True
) -> None:
    """Raise `UserError` for an unsupported option of `cfg`, whose dotted key is `path`."""
    nms, supported_options = cfg["nms"], _NMS_OPTIONS
    if allows_soft_nms and uses_soft_nms(cfg):
        supported_options = _NMS_OPTIONS | set(soft_nms.DEFAULT_OPTIONS)
        if nms.get("method", "linear") not in soft_nms.METHODS:
            raise UserError(f"ONNX export does not support {path}.nms.method={nms['method']!r}")
    elif (nms_type := nms.get("type", "nms")) != "nms":
        raise UserError(
            f"ONNX export does not support {path}.nms.type={nms_type!r}. Expected 'nms', or "
            "'soft_nms' in the last stage"
        )
    for name in sorted(set(nms) - supported_options):
        if nms[name] != _NO_OP_NMS_VALUES.get(name):
            raise UserError(f"ONNX export does not support {path}.nms.{name}={nms[name]!r}")
    for name in ("nms_pre", "max_per_img") if has_top_k else ("max_per_img",):
        if cfg.get(name, -1) < 1:
            raise UserError(f"ONNX export requires {path}.{name} >= 1, got {cfg.get(name)}")


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return the `rows` [batch size, row count, width] at `indices` [batch size, index count]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` highest `scores` [batch size, count] of each image, and their indices.

    The result is unsorted. If the count is below `k`, all scores are returned, and a dynamic count
    is padded to `k` with `INVALID_SCORE`.
    """
    if not isinstance(scores.shape[1], torch.SymInt) and scores.shape[1] <= k:
        return scores, torch.arange(scores.shape[1]).expand_as(scores)
    padded = pad(scores, (0, k), value=INVALID_SCORE)
    min_score = padded.topk(k).values[:, -1:]
    # Runtimes order equal scores differently, so select by a key that is unique.
    positions = torch.arange(padded.shape[1]).float()
    indices = (2 * positions[-1] * (padded - min_score).sign() - positions).topk(k).indices
    top_scores = padded.gather(1, indices)
    return top_scores, indices.where(top_scores >= 0, 0)


def apply_nms(
    boxes: Tensor, scores: Tensor, group_ids: Tensor, cfg: ConfigNode
) -> tuple[Tensor, Tensor]:
    """Apply NMS to the `boxes` of each group in `group_ids`, and return the indices and scores.

    `boxes` [batch size, box count, 4] must be non-negative. Both results have shape [batch size,
    `cfg.max_per_img`], and are sorted by descending score.
    """
    shape = len(boxes), cfg["max_per_img"]
    if cfg["nms"].get("class_agnostic"):
        group_ids = torch.zeros_like(group_ids)
    if not uses_soft_nms(cfg):
        boxes = boxes + group_ids[..., None] * (boxes.amax((1, 2), keepdim=True) + 1)
        return _apply_hard_nms(boxes, scores, cfg["nms"]["iou_threshold"], shape[1])
    indices, scores = torch.onnx.ops.symbolic_multi_out(
        f"{soft_nms.DOMAIN}::{soft_nms.OPERATOR}",
        [boxes, scores, group_ids],
        dtypes=[torch.int64, torch.float32],
        shapes=[shape, shape],
        version=1,
    )
    return indices, scores


def _apply_hard_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, count: int
) -> tuple[Tensor, Tensor]:
    """Apply standard NMS to `boxes`, and return exactly `count` indices and scores per image.

    The input is padded with `count` disjoint boxes outside the image, which NMS always keeps.
    """
    padding_boxes = torch.tensor([-3.0, -3, -2, -2]) - 2 * torch.arange(count)[:, None]
    padded_scores = pad(scores, (0, count), value=_PADDING_SCORE)
    inputs = [
        torch.cat([boxes, padding_boxes.expand(len(boxes), -1, -1)], 1),
        padded_scores[:, None],
        torch.tensor([count]),
        torch.tensor([min(iou_threshold + _IOU_MARGIN, 1.0)]),
        torch.tensor([(INVALID_SCORE + _PADDING_SCORE) / 2]),
    ]
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression", inputs, dtype=torch.int64, shape=(len(boxes) * count, 3)
    )
    indices = selected[:, 2].reshape(-1, count)
    kept_scores = padded_scores.gather(1, indices)
    return indices.where(kept_scores >= 0, 0), kept_scores
