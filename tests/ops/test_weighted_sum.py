import numpy as np
import pytest
import torch
from operator_helpers import (
    append_gradients,
    get_reference_path,
    given_choices,
    list_pairs,
)
from torch.nn.functional import grid_sample
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from mmdeform.ops import deform_aggregate, deform_attention

LEVELS = [(6, 9), (3, 5), (1, 2)]


def create_operands(device, batch=2, queries=5, heads=3, depth=4, levels=3, points=2):
    """Return the spatial shapes and the other operands. Many locations are out of bounds."""
    shapes, point_shape = LEVELS[:levels], (batch, queries, heads, levels, points)
    value = torch.randn(batch, sum(h * w for h, w in shapes), heads, depth)
    tensors = value, 1.6 * torch.rand(*point_shape, 2) - 0.3, torch.rand(point_shape)
    return torch.tensor(shapes, device=device), [t.to(device).requires_grad_() for t in tensors]


def run_attention(shapes, value, *rest):
    return deform_attention(value, shapes, *rest)


def compute_attention_by_grid_sample(shapes, value, locations, weights):
    total, levels = 0, value.split(shapes.prod(1).tolist(), 1)
    for level, (rows, size) in enumerate(zip(levels, shapes.tolist())):
        maps = rows.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, size)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = grid_sample(maps, grid, align_corners=False).unflatten(0, (len(value), -1))
        total = total + torch.einsum("nhdqp,nqhp->nqhd", samples, weights[:, :, :, level])
    return total.flatten(2)


def assert_matches_grid_sample(shapes, tensors):
    actual, expected = (
        append_gradients(f(shapes, *tensors), *tensors)
        for f in (run_attention, compute_attention_by_grid_sample)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@given_choices(
    shape=dict(
        batch=[1, 2, 3],
        queries=[1, 7, 40],
        heads=[1, 2, 5],
        depth=[1, 3, 8, 16, 32, 192],
        levels=[1, 3],
        points=[1, 4, 5],
    )
)
def test_attention_matches_grid_sample(device, shape):
    shapes, tensors = create_operands(device, **shape)
    assert_matches_grid_sample(shapes, tensors)


@pytest.mark.parametrize("queries", [11, 12])  # 66 and 72 points per head, on 71 pixels.
def test_clustered_points_match_grid_sample(device, queries):
    shapes, tensors = create_operands(device, queries=queries, heads=4)
    tensors[1].data.mul_(0.3)
    assert_matches_grid_sample(shapes, tensors)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 3), (3, 8)])
def test_result_is_independent_of_thread_count(threads, batch, heads, monkeypatch):
    monkeypatch.setattr("mmdeform.ops.kernels.cpu.weighted_sum.get_thread_count", lambda _: threads)
    shapes, tensors = create_operands("cpu", batch, heads=heads, depth=48)
    assert_matches_grid_sample(shapes, tensors)


def test_tiled_result_matches_grid_sample(device, monkeypatch):
    monkeypatch.setattr("mmdeform.ops.kernels.portable.MAX_TILE_ELEMENTS", 300)
    shapes, tensors = create_operands(device)
    assert_matches_grid_sample(shapes, tensors)


def test_aggregation_matches_dcnv3_reference(device):
    stored = np.load(get_reference_path("reference/dcnv3.npz"))
    cases = {key.split("/")[0] for key in stored} - {"layer"}
    assert len(cases) >= 4
    for case in cases:
        names = "input offset mask grad_output output grad_input grad_offset grad_mask".split()
        tensors = [torch.tensor(stored[f"{case}/{name}"], device=device) for name in names]
        names = "kernel_size stride padding dilation offset_scale".split()
        inputs = [tensor.requires_grad_() for tensor in tensors[:3]]
        output = deform_aggregate(*inputs, *(stored[f"{case}/{name}"].item() for name in names))
        actual = [output, *torch.autograd.grad(output, inputs, tensors[3])]
        assert_close(actual, tensors[4:], rtol=1e-4, atol=1e-4)


@given_choices(
    kernel=list_pairs(1, 3),
    stride=list_pairs(1, 2),
    padding=list_pairs(0, 2),
    dilation=list_pairs(1, 2),
    groups=[1, 3],
)
def test_aggregation_equals_depthwise_convolution_with_unit_filters(
    device, kernel, stride, padding, dilation, groups
):
    input, ones = torch.randn(2, 12, 7, 8, device=device), torch.ones(12, 1, *kernel, device=device)
    size = torch.conv2d(input, ones, None, stride, padding, dilation, 12).shape[2:]
    offset = torch.randn(2, *size, groups, *kernel[::-1], 2, device=device, requires_grad=True)
    mask = torch.rand(offset.shape[:-1], device=device, requires_grad=True)
    inputs = input.requires_grad_(), offset, mask
    window = kernel, stride, padding, dilation
    actual = deform_aggregate(
        input.permute(0, 2, 3, 1), offset.flatten(3), mask.flatten(3), *window
    )
    row_major = [t.transpose(4, 5).flatten(3).permute(0, 3, 1, 2) for t in (offset.flip(6), mask)]
    expected = deform_conv2d(input, row_major[0], ones, None, *window[1:], row_major[1]).permute(
        0, 2, 3, 1
    )
    assert_close(
        append_gradients(actual, *inputs), append_gradients(expected, *inputs), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("empty", ["batch", "queries", "points"])
def test_empty_axis_gives_zeros(device, empty):
    shapes, tensors = create_operands(device, **{empty: 0})
    output, grad_value, *_ = append_gradients(run_attention(shapes, *tensors), *tensors)
    assert output.shape == (*tensors[1].shape[:2], 12) and not output.any() and not grad_value.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30, -1e30])
def test_non_finite_location_affects_only_its_query(device, value):
    shapes, tensors = create_operands(device)
    expected = run_attention(shapes, *tensors)
    tensors[1].data[0, 1] = value
    output, *_ = append_gradients(run_attention(shapes, *tensors), *tensors)
    assert not output[0, 1].any() if abs(value) == 1e30 else output[0, 1].isnan().all()
    assert_close(output[:, 2:], expected[:, 2:])


def test_result_is_independent_of_strides(device):
    shapes, tensors = create_operands(device)
    expected = append_gradients(run_attention(shapes, *tensors), *tensors)
    transposed = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in tensors]
    assert_close(append_gradients(run_attention(LEVELS, *transposed), *transposed), expected)


def test_half_precision_matches_float32(device, half_dtype):
    shapes, tensors = create_operands(device)
    half_tensors = [tensor.to(half_dtype) for tensor in tensors]
    with torch.autocast(device, torch.bfloat16):
        actual = append_gradients(run_attention(shapes, *half_tensors), *half_tensors)
    assert {result.dtype for result in actual} == {half_dtype}
    expected = append_gradients(
        run_attention(shapes, *(t.float() for t in half_tensors)), *half_tensors
    )
    for result, reference_result in zip(actual, expected):
        scale = reference_result.abs().max().item()
        assert_close(result.float(), reference_result.float(), rtol=0.01, atol=0.01 * scale)


def test_invalid_arguments_raise_with_expected_and_actual():
    shapes, (value, locations, weights) = create_operands("cpu")
    for arguments, message in [
        ((value[:, 1:], shapes, locations, weights), "sum to value.shape\\[1\\]=70"),
        ((value, shapes[:2], locations, weights), r"\[2, queries, 3, 2, points, 2\]"),
        ((value, shapes, locations, weights[..., :1]), r"must be \[2, 5, 3, 3, 2\]"),
        ((value, shapes.float(), locations, weights), "must be integers"),
        ((value, shapes, locations.to("meta"), weights), "is on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            deform_attention(*arguments)
    with pytest.raises(ValueError, match=r"offset must be \[1, 2, 2, 18\].*got \[1, 4, 4, 18\]"):
        deform_aggregate(torch.ones(1, 4, 4, 8), torch.ones(1, 4, 4, 18), torch.ones(1, 4, 4, 9), 3)
