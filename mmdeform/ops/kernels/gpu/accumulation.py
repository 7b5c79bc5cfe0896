"""Accumulate the input's gradient atomically: in floating point, or in fixed point.

Integer addition is associative, so a fixed-point sum does not depend on the order of the threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def to_summand(value, fixed_point_scale):
    if fixed_point_scale is not None:
        value = (value * tl.load(fixed_point_scale)).to(tl.int64)
    return value


def compute_fixed_point_scale(term_count: int, *factors: Tensor | None) -> Tensor | None:
    """Return the largest scale at which `term_count` products of `factors` fit in an int64.

    Return None unless deterministic algorithms are enabled. A factor that is not finite gives 0
    or NaN, so that dividing by the scale makes the whole gradient non-finite.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return None
    bound: Tensor | float = max(term_count, 1) * 2.0**-62
    for factor in factors:
        if factor is not None:
            bound = bound * (factor.abs().max() if factor.numel() else factor.sum()).double()
    return torch.as_tensor(bound).clamp(min=2.0**-126).reciprocal().float()


def from_fixed_point(total: Tensor, scale: Tensor | None) -> Tensor:
    return total if scale is None else total / scale
