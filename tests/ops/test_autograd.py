"""Derivatives of every order, `torch.func`, and the registered operators."""

import pytest
import torch
from operator_cases import create_case, for_each_operator
from operator_helpers import append_gradients
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from mmdeform import ops


@for_each_operator
def test_gradcheck_passes_with_forward_mode_and_batched_gradients(name):
    case = create_case(name, dtype=torch.float64)
    checks = dict(check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert torch.autograd.gradcheck(case.function, case.inputs, fast_mode=True, **checks)


@for_each_operator
def test_gradgradcheck_passes(name):
    case = create_case(name, dtype=torch.float64)
    checks = dict(check_fwd_over_rev=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.function, case.inputs, **checks)


@for_each_operator
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_opcheck_passes(name, backend):
    operator = getattr(torch.ops.mmdeform, name).default
    torch.library.opcheck(operator, (*create_case(name).schema_arguments, backend))


@for_each_operator
def test_create_graph_gives_same_gradient_when_offset_depends_on_input(name):
    case = create_case(name)
    input, offset, *rest = case.inputs
    output = case.function(input, offset * input.square().mean(), *rest).square().sum()
    actual = torch.autograd.grad(output, input, create_graph=True)
    assert_close(actual, torch.autograd.grad(output, input), rtol=1e-4, atol=1e-4)


@for_each_operator
def test_func_transforms_match_reverse_mode(name):
    case = create_case(name, dtype=torch.float64)
    inputs, indices = tuple(case.inputs), tuple(range(len(case.inputs)))
    expected = torch.autograd.functional.jacobian(case.function, inputs)
    assert_close(torch.func.jacrev(case.function, indices)(*inputs), expected)
    assert_close(torch.func.jacfwd(case.function, indices)(*inputs), expected)
    actual = torch.func.grad(lambda *tensors: case.function(*tensors).sum(), indices)(*inputs)
    assert_close(actual, torch.autograd.grad(case.run().sum(), inputs))


@for_each_operator
def test_vmap_matches_loop_over_each_argument(name):
    case = create_case(name)
    for index, tensor in enumerate(case.inputs):

        def call_operator(replacement, index=index):
            return case.function(*case.inputs[:index], replacement, *case.inputs[index + 1 :])

        batch = torch.stack([tensor, tensor.flip(0) * 0.9])
        expected = torch.stack([call_operator(each) for each in batch])
        assert_close(torch.vmap(call_operator)(batch), expected, rtol=1e-4, atol=1e-4)


def test_vmap_accepts_batched_rois():
    input, rois, *_ = create_case("deform_roi_pool").schema_arguments
    batch = torch.stack([rois, rois * torch.tensor([1, 1, 1, 2, 3])])
    actual = torch.vmap(lambda each: ops.deform_roi_pool(input, each, None, 2))(batch)
    assert_close(actual, torch.stack([ops.deform_roi_pool(input, each, None, 2) for each in batch]))


@for_each_operator
def test_registered_operator_supports_forward_mode(name):
    input, *rest = create_case(name).schema_arguments
    input, tangent = input.detach(), torch.randn_like(input)

    def call_operator(tensor):
        return getattr(torch.ops.mmdeform, name)(tensor, *rest, "auto")

    with forward_ad.dual_level():
        dual_result = forward_ad.unpack_dual(
            call_operator(forward_ad.make_dual(input, tangent))
        ).tangent
    expected = call_operator(tangent)  # Each operator is linear in its input.
    assert_close(dual_result, expected, rtol=1e-4, atol=1e-4)
    assert_close(
        torch.func.jvp(call_operator, (input,), (tangent,))[1], expected, rtol=1e-4, atol=1e-4
    )


@for_each_operator
def test_out_of_bounds_sample_is_zero_although_input_is_infinite(name, backend, device):
    if (backend, device) == ("torchvision", "cpu") and "pool" in name:
        pytest.skip("torchvision's CPU kernel multiplies pixel 0 by a zero weight")
    case = create_case(name, device)
    case.inputs[0].data.fill_(torch.inf)
    case.inputs[1].data.fill_(50)
    assert not any(tensor.any() for tensor in append_gradients(case.run(), *case.inputs[:2])[:2])


@for_each_operator
def test_gradient_of_one_input_is_independent_of_other_inputs_requiring_grad(name, device):
    case = create_case(name, device)
    _, *expected = append_gradients(case.run(), *case.inputs)
    for index, grad in enumerate(expected):
        inputs = [t.detach().requires_grad_(i == index) for i, t in enumerate(case.inputs)]
        assert_close(append_gradients(case.function(*inputs), inputs[index])[1], grad)


def test_flop_count_equals_that_of_standard_convolution():
    input, offset, weight, _ = create_case("deform_conv2d").inputs

    def count_flops(function):
        with FlopCounterMode(display=False) as counter:
            function().sum().backward()
        return counter.get_total_flops()

    actual = count_flops(lambda: ops.deform_conv2d(input, offset, weight))
    assert actual == count_flops(lambda: torch.conv2d(input, weight)) > 0


@pytest.mark.parametrize(
    ("name", "point_count"), [("deform_attention", 4), ("deform_aggregate", 4)]
)
def test_flop_count_is_one_multiply_add_per_point_and_output(name, point_count):
    with FlopCounterMode(display=False) as counter:
        output = create_case(name).run()
    assert counter.get_total_flops() == 2 * point_count * output.numel()
