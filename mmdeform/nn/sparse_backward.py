"""A convolution whose output gradient is sparse, as in an RPN."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, pad
from torch.nn.grad import conv2d_input, conv2d_weight

_MAX_NONZERO_FRACTION = 0.25


class SparseBackwardConv(nn.Conv2d):
    """A 3×3 convolution (stride 1, padding 1) whose CPU backward pass skips zero gradients."""

    def forward(self, input: Tensor) -> Tensor:
        # On a GPU, locating the nonzero gradients would synchronize with the host.
        is_cpu_training = self.training and torch.is_grad_enabled() and input.is_cpu
        if not is_cpu_training or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(input)
        return _SparseBackwardFunction.apply(input, self.weight, self.bias)


class _SparseBackwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return conv2d(input, weight, bias, padding=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input, weight = ctx.saved_tensors
        nonzero_mask = (grad.amax(1) != 0) | (grad.amin(1) != 0)
        if nonzero_mask.sum() > _MAX_NONZERO_FRACTION * nonzero_mask.numel():
            grad_input = conv2d_input(input.shape, weight, grad, padding=1)
            grad_weight = conv2d_weight(input, weight.shape, grad, padding=1)
            return grad_input, grad_weight, grad.sum((0, 2, 3))
        batch_index, y, x = nonzero_mask.nonzero().T
        rows = grad[batch_index, :, y, x]
        padded = pad(input, (1, 1, 1, 1))
        patches = padded.unfold(2, 3, 1).unfold(3, 3, 1)[batch_index, :, y, x].flatten(1)
        grad_patches = (rows @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        grad_padded = padded.zero_()
        for i in range(3):
            for j in range(3):
                grad_padded[batch_index, :, y + i, x + j] += grad_patches[:, :, i, j]
        return grad_padded[:, :, 1:-1, 1:-1], (rows.T @ patches).view(weight.shape), rows.sum(0)
