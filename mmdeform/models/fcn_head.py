"""The head of FCN-32s, 16s and 8s (Long, Shelhamer and Darrell 2015)."""

from collections.abc import Sequence
from typing import cast

import torch
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from mmengine.structures import PixelData
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from ..constants import IGNORE_INDEX
from ..errors import UserError
from .feature_grid import FeatureGrid
from .upsample import BilinearUpsample

_IMAGE_GRID = FeatureGrid(channels=0, stride=1, center=0)


@MODELS.register_module()
class FCNSegHead(BaseModule):
    """A segmentation head that scores each feature map, then upsamples and sums the scores.

    Args:
        grids: (channels, stride, center) of each input feature map, from shallow to deep. `FCN`
            and `DetectorWithFCN` read the default from their backbone.
        stride: stride of the finest feature map to add: 32, 16 or 8.
        balance: weight each pixel by its class's frequency in the batch to the power `-balance`.
            0 gives the paper's loss; 1 gives every class the same total weight.
    """

    def __init__(
        self,
        num_classes: int,
        grids: Sequence[tuple[int, int, float]],
        stride: int = 8,
        learn_upsampling: bool = True,
        balance: float = 0,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        if num_classes > IGNORE_INDEX:
            raise ValueError(f"num_classes must be at most {IGNORE_INDEX}, got {num_classes}")
        deepest, *skips = (FeatureGrid(*grid) for grid in reversed(grids))
        used = [deepest, *(grid for grid in skips if grid.stride >= stride)]
        if used[-1].stride > stride:
            raise ValueError(
                f"stride={stride} is below the backbone's smallest output stride, {used[-1].stride}"
            )
        self.num_classes, self.balance = num_classes, balance
        self.scores = nn.ModuleList(nn.Conv2d(grid.channels, num_classes, 1) for grid in used)
        # Keyed by strides, so that FCN-16s loads only the matching upsamplers of FCN-32s.
        self.upsamplers = nn.ModuleDict(
            {
                f"{coarse.stride}to{fine.stride}": BilinearUpsample(num_classes, coarse, fine)
                for coarse, fine in zip(used, [*used[1:], _IMAGE_GRID])
            }
        ).requires_grad_(learn_upsampling)
        self._zero_scores()

    def _zero_scores(self) -> None:
        for parameter in self.scores.parameters():
            nn.init.zeros_(parameter)

    def init_weights(self) -> None:
        self._zero_scores()
        super().init_weights()

    def forward(self, features: Sequence[Tensor], size: tuple[int, ...]) -> Tensor:
        """Return logits [batch, classes, *size] for an input image of `size` (height, width)."""
        fused, *skips = (score(x) for score, x in zip(self.scores, reversed(features)))
        upsamplers = cast(list[BilinearUpsample], list(self.upsamplers.values()))
        for upsampler, skip in zip(upsamplers, skips):
            fused = upsampler.upsample_to_size(fused, skip.shape[2:]) + skip
        return upsamplers[-1].upsample_to_size(fused, size)

    def loss(self, logits: Tensor, samples: SampleList) -> dict[str, Tensor]:
        """Return the cross-entropy of `logits`, excluding padding and `IGNORE_INDEX` pixels."""
        labels = logits.new_full(logits[:, 0].shape, IGNORE_INDEX, dtype=torch.long)
        for padded, sample in zip(labels, samples):
            if "gt_sem_seg" not in sample:
                raise UserError('FCNSegHead needs dict(type="LoadSegMap") in the training pipeline')
            gt_mask = sample.gt_sem_seg.sem_seg[0]
            padded[: gt_mask.shape[0], : gt_mask.shape[1]] = gt_mask
        counts = _count_labels(labels)[: self.num_classes].float()
        weights = counts.clamp(min=1) ** -self.balance
        total = cross_entropy(
            logits.float(), labels, weights, ignore_index=IGNORE_INDEX, reduction="sum"
        )
        return dict(loss_seg=total / (weights @ counts).clamp(min=1))

    def predict(self, logits: Tensor, samples: SampleList, rescale: bool = True) -> None:
        """Set `pred_sem_seg` of each sample from `logits`. `rescale` selects the original size."""
        for scores, sample in zip(logits, samples):
            scores = scores[:, : sample.img_shape[0], : sample.img_shape[1]].float()
            size = tuple(sample.ori_shape if rescale else sample.img_shape)
            max_score = scores.new_full(size, -torch.inf)
            labels = scores.new_zeros(size, dtype=torch.uint8)
            # Resizing one class at a time bounds the memory for large images.
            for label, score in enumerate(scores):
                if score.shape != size:
                    score = interpolate(score[None, None], size, mode="bilinear")[0, 0]
                labels.masked_fill_(score > max_score, label)
                max_score = torch.maximum(max_score, score)
            sample.pred_sem_seg = PixelData(sem_seg=labels[None])


def _count_labels(labels: Tensor) -> Tensor:
    """Return the pixel count of each label. `bincount` would synchronize with the host."""
    rows = labels.flatten(0, 1)
    counts = rows.new_zeros(len(rows), IGNORE_INDEX + 1)
    return counts.scatter_add_(1, rows, torch.ones_like(rows)).sum(0)
