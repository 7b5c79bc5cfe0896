"""Soft non-maximum suppression (Bodla et al. 2017)."""

import torch
from torch import Tensor

METHODS = "naive", "linear", "gaussian"


def soft_nms(
    boxes: Tensor, scores: Tensor, method: str, iou_threshold: float, sigma: float, min_score: float
) -> tuple[Tensor, Tensor]:
    """Apply soft-NMS, and return the kept indices, in selection order, and their decayed scores.

    Each step selects the highest-scoring box and decays the scores of the overlapping boxes.
    `method` is "linear", "gaussian" or "naive" (standard NMS).
    """
    from .kernels.cpu.suppression import decay_scores  # Import Numba only when needed.

    corners, decayed = (t.detach().cpu().float().contiguous().numpy() for t in (boxes, scores))
    options = METHODS.index(method), float(iou_threshold), float(sigma), float(min_score)
    kept, decayed = decay_scores(corners, decayed, *options)
    return torch.from_numpy(kept).to(boxes.device), torch.from_numpy(decayed).to(scores)
