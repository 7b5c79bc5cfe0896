"""The loop of soft-NMS, in which each step depends on the previous one."""

import numpy as np

from .launch import jit_kernel

_LINEAR, _GAUSSIAN = 1, 2


@jit_kernel
def decay_scores(
    boxes: np.ndarray,
    scores: np.ndarray,
    method: int,
    threshold: float,
    sigma: float,
    min_score: float,
) -> tuple[np.ndarray, np.ndarray]:
    scores, candidates, count = scores.copy(), np.arange(len(scores)), len(scores)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    kept, kept_count = np.empty(count, np.int64), 0
    best = scores.argmax() if count else -1
    while best >= 0:
        kept[kept_count], kept_count = best, kept_count + 1
        next_best, remaining = -1, 0
        for position in range(count):
            i = candidates[position]
            if i == best:
                continue
            width = min(boxes[i, 2], boxes[best, 2]) - max(boxes[i, 0], boxes[best, 0])
            height = min(boxes[i, 3], boxes[best, 3]) - max(boxes[i, 1], boxes[best, 1])
            if width > 0 and height > 0:
                iou = width * height / (areas[best] + areas[i] - width * height)
                if method == _GAUSSIAN:
                    scores[i] *= np.exp(-iou * iou / sigma)
                elif iou >= threshold:
                    scores[i] *= 1 - iou if method == _LINEAR else 0
            if scores[i] >= min_score:
                candidates[remaining], remaining = i, remaining + 1
                if next_best < 0 or scores[i] > scores[next_best]:
                    next_best = i
        best, count = next_best, remaining
    return kept[:kept_count], scores[kept[:kept_count]]
