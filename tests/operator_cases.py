"""One small call of each operator, for tests that apply to all of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from mmdeform import ops

for_each_operator = pytest.mark.parametrize(
    "name",
    [
        "deform_conv2d",
        "deform_roi_pool",
        "deform_ps_roi_pool",
        "deform_attention",
        "deform_aggregate",
    ],
)


class Case(NamedTuple):
    function: Callable  # Takes `inputs`. `inputs[1]` determines where `inputs[0]` is sampled.
    inputs: list
    schema_arguments: tuple  # For `torch.ops.mmdeform`, without the backend.

    def run(self):
        return self.function(*self.inputs)


def create_case(name, device="cpu", dtype=torch.float32):
    def create_tensors(*shapes):
        return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]

    operator = getattr(ops, name)
    if name == "deform_conv2d":
        inputs = create_tensors((2, 4, 4, 5), (2, 16, 3, 4), (3, 4, 2, 2), (2, 8, 3, 4))
        arguments = *inputs[:3], None, inputs[3], [1, 1], [0, 0], [1, 1]
        return Case(lambda x, offset, w, mask: operator(x, offset, w, mask=mask), inputs, arguments)
    if name == "deform_attention":
        inputs = create_tensors((2, 16, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2))
        inputs[1].data.uniform_()
        shapes = torch.tensor([[3, 4], [2, 2]], device=device)
        arguments = inputs[0], shapes, *inputs[1:]
        return Case(lambda value, *rest: operator(value, shapes, *rest), inputs, arguments)
    if name == "deform_aggregate":
        inputs = create_tensors((2, 4, 5, 4), (2, 3, 4, 16), (2, 3, 4, 8))
        arguments = *inputs, 1.5, [2, 2], [1, 1], [0, 0], [1, 1]
        return Case(partial(operator, kernel_size=2, offset_scale=1.5), inputs, arguments)
    inputs = create_tensors((2, 8, 5, 6), (2, 2, 2, 2))
    rois = torch.tensor([[0, 0.4, 1.1, 5.2, 4.3], [1, -1.3, 0.7, 3.9, 6.1]], device=device)
    arguments = inputs[0], rois, inputs[1], [2, 2], 1.0, 0, 0.1
    return Case(lambda input, offset: operator(input, rois, offset, 2), inputs, arguments)
