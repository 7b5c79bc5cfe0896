"""Deformable operators as functions on tensors."""

from .aggregation import deform_aggregate
from .attention import deform_attention
from .backends import Backend, use_backend
from .conv import deform_conv2d
from .pool import deform_ps_roi_pool, deform_roi_pool

__all__ = [
    "Backend",
    "deform_aggregate",
    "deform_attention",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "deform_roi_pool",
    "use_backend",
]
