"""Derive an extension's forward and backward functions from a differentiable function."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def compute_output(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Return `function(*inputs)` as a contiguous, detached tensor, like a compiled extension."""
    with torch.no_grad():
        return function(*inputs).contiguous().detach()


def compute_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """Return the gradient of each of `inputs`. This recomputes `function(*inputs)`."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
    return list(torch.autograd.grad(output, leaves, grad_output.to(output.dtype)))
