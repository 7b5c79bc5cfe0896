"""The Triton backend.

Only a layer's hyperparameters are compile-time constants, so a new image size needs no compilation.
"""

from .conv import run_convolution, run_convolution_backward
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
