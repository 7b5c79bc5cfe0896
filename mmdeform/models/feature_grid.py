"""The positions of a backbone's feature pixels in the image."""

from typing import NamedTuple

import numpy as np
from mmdet.models.backbones import ResNet
from torch import nn


class FeatureGrid(NamedTuple):
    """A feature map's geometry: pixel `i` is centered on image pixel `center + i · stride`."""

    channels: int
    stride: int
    center: float


def get_output_grids(backbone: nn.Module) -> list[FeatureGrid]:
    """Return the `grids` attribute of `backbone`, or compute the grids of an mmdet ResNet."""
    if grids := getattr(backbone, "grids", None):
        return list(grids)
    if not isinstance(backbone, ResNet):
        raise ValueError(
            f"backbone {type(backbone).__name__} has no `grids` attribute. Set seg_head.grids to "
            "one (channels, stride, center of the first feature pixel) for each backbone output"
        )
    strides = (4 * np.cumprod(backbone.strides)).tolist()
    last_stage = len(strides) - 1
    return [
        FeatureGrid(backbone.feat_dim >> (last_stage - stage), strides[stage], 0)
        for stage in backbone.out_indices
    ]
