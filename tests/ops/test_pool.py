import functools
import itertools

import numpy as np
import pytest
import torch
import torchvision
from operator_helpers import (
    append_gradients,
    get_reference_path,
    given_choices,
    list_pairs,
)
from torch.nn.functional import grid_sample
from torch.testing import assert_close

from mmdeform.ops import deform_ps_roi_pool, deform_roi_pool

ALIGNED = {
    deform_roi_pool: functools.partial(torchvision.ops.roi_align, aligned=True),
    deform_ps_roi_pool: torchvision.ops.ps_roi_align,
}
for_both_poolings = pytest.mark.parametrize("pool", list(ALIGNED))


def create_operands(pool, device, depth=6, groups=3, size=(2, 3), rois=5, dtype=torch.float32):
    """Return 2 feature maps of 9×11, boxes that extend beyond the maps, and offsets."""
    bins = size[0] * size[1] if pool is deform_ps_roi_pool else 1
    corner, extent = torch.rand(rois, 2) * 24 - 6, torch.rand(rois, 2) * 18 + 0.5
    boxes = torch.cat([torch.randint(2, (rois, 1)), corner, corner + extent], 1).to(device, dtype)
    input, offset = torch.randn(2, depth * bins, 9, 11), torch.randn(rois, 2 * groups, *size)
    return (
        input.to(device, dtype).requires_grad_(),
        boxes,
        offset.to(device, dtype).requires_grad_(),
    )


SHAPES = dict(
    depth=[3, 6, 63],
    size=list_pairs(1, 3),
    ratio=range(0, 4),
)


@for_both_poolings
@given_choices(**SHAPES)
def test_no_offset_matches_torchvision(device, pool, depth, size, ratio):
    input, rois, _ = create_operands(pool, device, depth, size=size)
    actual, expected = (
        pool(input, rois, None, size, 0.5, ratio),
        ALIGNED[pool](input, rois, size, 0.5, ratio),
    )
    assert_close(
        append_gradients(actual, input), append_gradients(expected, input), rtol=1e-4, atol=1e-4
    )


@for_both_poolings
def test_uniform_offset_equals_shifted_box(device, pool):
    input, rois, _ = create_operands(pool, device)
    shift = torch.tensor([1.5, -0.7], device=device)  # (dx, dy)
    converted = rois + torch.nn.functional.pad(
        (0.2 * shift * (rois[:, 3:] - rois[:, 1:3])).repeat(1, 2), (1, 0)
    )
    actual = pool(input, rois, shift.view(1, 2, 1, 1).expand(5, 2, 2, 3), (2, 3), 0.5, 2, gamma=0.2)
    assert_close(actual, ALIGNED[pool](input, converted, (2, 3), 0.5, 2), rtol=1e-4, atol=1e-4)


def test_result_matches_mxnet_reference(device):
    stored = np.load(get_reference_path("reference/deform_pool_mxnet.npz"))
    cases = {key.split("/")[0] for key in stored}
    assert any(case.startswith("ps_") for case in cases)
    for case in cases:
        names = "input rois offset grad_output output grad_input grad_offset".split()
        input, rois, offset, grad, *expected = (
            torch.tensor(stored[f"{case}/{n}"]).to(device) for n in names
        )
        settings = (
            stored[f"{case}/{n}"].tolist()
            for n in "output_size spatial_scale sampling_ratio gamma".split()
        )
        pool = deform_ps_roi_pool if case.startswith("ps_") else deform_roi_pool
        output = pool(input.requires_grad_(), rois, offset.requires_grad_(), *settings)
        actual = output, *torch.autograd.grad(output, (input, offset), grad)
        assert_close(list(actual), expected, rtol=1e-4, atol=1e-4)


def pool_by_grid_sample(sensitive, input, rois, offset, size, scale, ratio, gamma=0.1):
    """Compute the definition one bin at a time, with torch's bilinear sampling."""
    groups, extent = offset.shape[1] // 2, input.new_tensor(input.shape[:1:-1])  # (W, H)
    output = []
    for roi, shifts in zip(rois, offset):
        corner, extent_xy = roi[1:3] * scale - 0.5, (roi[3:] - roi[1:3]) * scale  # (x, y)
        bin_size = extent_xy / extent_xy.new_tensor(size[::-1])
        counts = [ratio or max(int(side.ceil()), 0) for side in bin_size]
        within = [(torch.arange(count).to(input) + 0.5) / max(count, 1) for count in counts]
        within = torch.stack(torch.meshgrid(*within, indexing="xy"), 2).reshape(-1, 2)
        bins = []
        for i, j in itertools.product(*map(range, size)):
            maps = input[int(roi[0])]
            maps = maps.unflatten(0, (-1, *size))[:, i, j] if sensitive else maps
            shift = gamma * shifts[:, i, j].view(groups, 1, 2) * extent_xy
            points = corner + (within + within.new_tensor([j, i])) * bin_size + shift
            in_bounds = ((points >= -1) & (points <= extent)).all(2)
            grid = 2 * points[:, None] / (extent - 1) - 1
            values = grid_sample(maps.unflatten(0, (groups, -1)), grid, "bilinear", "border", True)
            bins.append(
                (values[:, :, 0] * in_bounds[:, None]).sum(2).flatten() / max(len(within), 1)
            )
        output.append(torch.stack(bins, 1).unflatten(1, size))
    return torch.stack(output)


@for_both_poolings
@given_choices(**SHAPES, groups=[1, 3], inverted=[False, True])
def test_offsets_match_grid_sample(device, pool, depth, size, ratio, groups, inverted):
    input, rois, offset = create_operands(pool, device, depth, groups, size, rois=6)
    rois = rois[:, [0, 3, 2, 1, 4]] if inverted else rois
    actual = append_gradients(pool(input, rois, offset, size, 0.5, ratio), input, offset)
    expected = pool_by_grid_sample(
        pool is deform_ps_roi_pool, input, rois, offset, size, 0.5, ratio
    )
    assert_close(actual, append_gradients(expected, input, offset), rtol=1e-3, atol=1e-3)


def test_integer_coordinate_uses_forward_difference(device):
    input = torch.tensor([0.0, 1, 4, 9], device=device).expand(1, 1, 4, 4)
    offset = torch.zeros(1, 2, 1, 1, device=device, requires_grad=True)
    rois = torch.tensor([[0.0, 1, 1, 2, 2]], device=device)
    deform_roi_pool(input, rois, offset, 1, gamma=1).sum().backward()
    assert offset.grad.flatten().tolist() == [4 - 1, 0]


@for_both_poolings
def test_empty_rois_support_backward(device, pool):
    input, rois, offset = create_operands(pool, device, rois=0)
    output, grad_input, grad_offset = append_gradients(
        pool(input, rois, offset, (2, 3)), input, offset
    )
    assert output.shape == (0, 6, 2, 3) and grad_offset.shape == offset.shape
    assert not grad_input.any()


@pytest.mark.parametrize("ratio", [0, 2])
def test_extreme_boxes_without_offset_are_finite_or_nan(device, ratio):
    input, rois, _ = create_operands(deform_roi_pool, device, rois=6)
    finite = [[3, 3, 3, 3], [8, 2, 2, 7], [-1e9, -1e9, 1e9, 1e9], [0, 0, 1e30, 1e30]]
    rois[:, 1:] = torch.tensor([*finite, [0, 0, torch.inf, 4], [torch.nan, 0, 4, 4]])
    output, _ = append_gradients(deform_roi_pool(input, rois, None, (2, 3), 1, ratio), input)
    assert output[:4].isfinite().all() and output[4:].isnan().all()


@for_both_poolings
@pytest.mark.parametrize("ratio", [0, 2])
def test_extreme_boxes_and_offsets_affect_only_their_roi(device, pool, ratio):
    input, rois, offset = create_operands(pool, device, rois=10)
    expected = pool(input, rois, offset, (2, 3), 1, ratio)[9]
    finite = [[3, 3, 3, 3], [8, 7, 2, 1], [-1e9, -1e9, 1e9, 1e9], [0, 0, 1e30, 1e30]]
    rois[:6, 1:] = torch.tensor([*finite, [0, 0, torch.inf, 4], [torch.nan, 0, 4, 4]])
    offset.data[6], offset.data[7], offset.data[8] = torch.nan, torch.inf, 1e30
    output, *_ = append_gradients(pool(input, rois, offset, (2, 3), 1, ratio), input, offset)
    assert output[:4].isfinite().all() and output[4:8].isnan().all() and not output[8].any()
    assert_close(output[9], expected)


def test_huge_box_counts_out_of_bounds_samples_as_zero(device):
    input, rois = (
        torch.rand(1, 1, 9, 11, device=device),
        torch.tensor([[0, -300.3, -200.2, 400, 500]]),
    )
    expected = ALIGNED[deform_roi_pool](input, rois.to(device), 2)
    assert expected.any()
    assert_close(deform_roi_pool(input, rois.to(device), None, 2), expected, rtol=1e-3, atol=1e-8)


@for_both_poolings
def test_result_is_independent_of_strides_and_dtype(device, pool):
    input, rois, offset = create_operands(pool, device)

    def compute_results(input, offset):
        return append_gradients(pool(input, rois, offset, (2, 3), 0.5), input, offset)

    channels_last = [t.contiguous(memory_format=torch.channels_last) for t in (input, offset)]
    roi_innermost = input, offset.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    for converted in (
        channels_last,
        roi_innermost,
        [t.mT.contiguous().mT for t in (input, offset)],
    ):
        assert_close(compute_results(*converted), compute_results(input, offset))
    for dtype in (torch.float16, torch.bfloat16):
        half_tensors = input.to(dtype), offset.to(dtype)
        assert_close(
            compute_results(*half_tensors)[0],
            compute_results(*(t.float() for t in half_tensors))[0].to(dtype),
        )


@for_both_poolings
@pytest.mark.parametrize("index", [2, -1, 0.5, torch.nan])
def test_out_of_range_batch_index_raises(device, backend, pool, index):
    if device != "cpu" or backend == "triton":
        pytest.skip("this is a device assertion, which test_gpu.py checks in a subprocess")
    input, rois, offset = create_operands(pool, device)
    rois[3, 0] = index
    rois[4, 0] = index
    with pytest.raises(ValueError, match=f"RoI 3 has batch index {index}, but the batch size is 2"):
        pool(input, rois, offset, (2, 3))


def test_invalid_shape_raises_with_expected_and_actual():
    input, rois, offset = create_operands(deform_roi_pool, "cpu")
    with pytest.raises(ValueError, match=r"\[5, 2·groups, 3, 3\].*got \[5, 6, 2, 3\]"):
        deform_roi_pool(input, rois, offset, 3)
    with pytest.raises(ValueError, match=r"groups dividing the 4 output channels"):
        deform_roi_pool(input[:, :4], rois, offset, (2, 3))
    with pytest.raises(ValueError, match=r"rois must be \[RoIs, 5\].*got \[5, 4\]"):
        deform_roi_pool(input, rois[:, 1:], None, 3)
    with pytest.raises(ValueError, match=r"2×2 bins.*got \[2, 6, 9, 11\]"):
        deform_ps_roi_pool(input, rois, None, 2)
