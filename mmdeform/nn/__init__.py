"""Deformable layers for plain PyTorch. This package does not import OpenMMLab packages."""

from .aggregation import DCNv3, DCNv4
from .attention import MultiScaleDeformableAttention
from .conversion import make_deformable
from .convolution import DeformConv, DeformConv2d
from .pooling import DeformRoIPool, PSRoIPool

__all__ = [
    "DCNv3",
    "DCNv4",
    "DeformConv",
    "DeformConv2d",
    "DeformRoIPool",
    "MultiScaleDeformableAttention",
    "PSRoIPool",
    "make_deformable",
]
