"""The Numba backend."""

from .conv_backward import run_convolution_backward
from .conv_forward import run_convolution
from .pooling import run_pooling, run_pooling_backward
from .weighted_sum import (
    run_aggregation,
    run_aggregation_backward,
    run_attention,
    run_attention_backward,
)

__all__ = [
    "run_aggregation",
    "run_aggregation_backward",
    "run_attention",
    "run_attention_backward",
    "run_convolution",
    "run_convolution_backward",
    "run_pooling",
    "run_pooling_backward",
]
