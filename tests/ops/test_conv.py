from unittest import mock

import pytest
import torch
import torchvision
from operator_helpers import given_choices, list_pairs
from torch.nn.functional import conv2d
from torch.testing import assert_close

from mmdeform.ops import deform_conv2d


def create_operands(
    device,
    batch=2,
    channels=12,
    size=(5, 7),
    kernel=(3, 2),
    groups=2,
    offset_groups=3,
    stride=(2, 1),
    padding=(1, 0),
    dilation=(1, 2),
    dtype=torch.float32,
    filters=2,
):
    steps = dict(stride=stride, padding=padding, dilation=dilation)
    input, weight = (
        torch.randn(batch, channels, *size),
        torch.randn(filters * groups, channels // groups, *kernel),
    )
    output_size, points = (
        conv2d(input, weight, groups=groups, **steps).shape[2:],
        offset_groups * kernel[0] * kernel[1],
    )
    tensors = dict(
        input=input,
        offset=2 * torch.randn(batch, 2 * points, *output_size),
        weight=weight,
        bias=torch.randn(filters * groups),
        mask=torch.rand(batch, points, *output_size),
    )
    return {name: t.to(device, dtype).requires_grad_() for name, t in tensors.items()}, steps


def compute_output_and_grads(function, tensors, steps):
    output = function(**tensors, **steps)
    grad = torch.linspace(-1, 2, output.numel()).view(output.shape).sin().to(output)
    return output, *torch.autograd.grad(output, list(tensors.values()), grad)


def assert_matches_torchvision(tensors, steps):
    actual = compute_output_and_grads(deform_conv2d, tensors, steps)
    expected = compute_output_and_grads(torchvision.ops.deform_conv2d, tensors, steps)
    assert_close(actual, expected, rtol=1e-4, atol=2e-4)


@given_choices(
    shape=(
        dict(
            batch=range(1, 4),
            channels=[6, 24, 96],
            size=list_pairs(7, 10),
            kernel=list_pairs(1, 3),
            groups=[1, 2, 6],
            offset_groups=[1, 3, 6],
            stride=list_pairs(1, 3),
            padding=list_pairs(0, 2),
            dilation=list_pairs(1, 3),
        )
    ),
    modulated=[False, True],
    integer_offsets=[False, True],
)
def test_values_and_gradients_match_torchvision(device, shape, modulated, integer_offsets):
    tensors, steps = create_operands(device, **shape)
    if not modulated:
        del tensors["mask"]
    if (
        integer_offsets
    ):  # Training starts on integer coordinates, where the derivative is one-sided.
        tensors["offset"].data.round_()
    assert_matches_torchvision(tensors, steps)


@pytest.mark.parametrize(
    "shape",
    [
        dict(batch=33),
        dict(batch=80),
        dict(size=(2, 5), kernel=(3, 3), padding=(1, 1), dilation=(1, 1)),
        dict(kernel=(7, 7), padding=(3, 3), dilation=(1, 1), channels=3, groups=1, offset_groups=1),
        dict(groups=12, offset_groups=12),
        dict(channels=128, groups=1, offset_groups=1, size=(24, 24)),  # large enough for threads
    ],
)
def test_unusual_shapes_match_torchvision(device, shape):
    assert_matches_torchvision(*create_operands(device, **shape))


@pytest.mark.parametrize("max_elements", [500, 1100])  # Rows of an image, and whole images.
@pytest.mark.parametrize("shape", [dict(groups=1), dict(groups=2), dict(groups=12, filters=1)])
def test_tiled_result_matches_torchvision(device, backend, shape, max_elements, monkeypatch):
    limits = dict(
        numba="cpu.tiled_backward.MAX_TILE_ELEMENTS", triton="gpu.conv.MAX_COLUMN_ELEMENTS"
    )
    limit = limits.get(backend, "portable.MAX_TILE_ELEMENTS")
    monkeypatch.setattr(f"mmdeform.ops.kernels.{limit}", max_elements)
    assert_matches_torchvision(*create_operands(device, **shape))


@given_choices(
    depth=[16, 40, 64, 144],
    offset_groups=range(1, 4),
    filters=range(1, 101),
    threads=range(1, 6),
    frozen=["input", "weight", "bias"],
)
def test_result_is_independent_of_thread_count(depth, offset_groups, filters, threads, frozen):
    shape = dict(channels=depth * offset_groups, groups=1, offset_groups=offset_groups)
    tensors, steps = create_operands("cpu", size=(15, 11), filters=filters, **shape)
    tensors["weight"].data /= 10
    steps[frozen] = tensors.pop(frozen).detach()
    with mock.patch("torch.get_num_threads", return_value=threads):
        assert_matches_torchvision(tensors, steps)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        dict(channels=48, groups=1, filters=4),
        dict(channels=4, groups=4, offset_groups=2, filters=1),
    ],
)
def test_empty_batch_supports_backward(device, shape):
    output, *grads = compute_output_and_grads(
        deform_conv2d, *create_operands(device, batch=0, **shape)
    )
    assert output.shape == (0, 4, 3, 5)
    assert not grads[2].any()


@pytest.mark.parametrize("dilation", [1, 3])
def test_scaled_tap_offsets_equal_dilation(device, dilation):
    input, weight = torch.randn(1, 4, 9, 8, device=device), torch.randn(5, 4, 3, 3, device=device)
    taps = torch.cartesian_prod(*[torch.arange(-1.0, 2, device=device)] * 2)
    offset = ((dilation - 1) * taps).view(1, 18, 1, 1).expand(1, 18, 9, 8)
    expected = conv2d(input, weight, padding=dilation, dilation=dilation)
    assert_close(deform_conv2d(input, offset, weight, padding=1), expected, rtol=1e-5, atol=1e-5)


def test_result_is_independent_of_strides(device):
    tensors, steps = create_operands(device)
    expected = compute_output_and_grads(deform_conv2d, tensors, steps)
    for convert in (
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.mT.contiguous().mT,
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
    ):
        converted = {name: convert(t) if t.dim() == 4 else t for name, t in tensors.items()}
        assert_close(compute_output_and_grads(deform_conv2d, converted, steps), expected)
    tensors["input"] = tensors["input"].contiguous(memory_format=torch.channels_last)
    assert deform_conv2d(**tensors, **steps).is_contiguous(memory_format=torch.channels_last)


def test_half_precision_keeps_coordinates_exact(device, half_dtype):
    """Above 2048, neither float16 nor bfloat16 can distinguish adjacent pixel coordinates."""
    dtype = half_dtype
    input = (torch.arange(3000, device=device) % 7).to(dtype).view(1, 1, 1, -1).requires_grad_()
    offset = (
        torch.tensor([0, 0.5], device=device, dtype=dtype).view(1, 2, 1, 1).expand(1, 2, 1, 3000)
    )
    output = deform_conv2d(input, offset, torch.ones(1, 1, 1, 1, device=device))
    assert_close(output[..., :-1], (input[..., :-1] + input[..., 1:]) / 2, rtol=0, atol=0)
    assert torch.autograd.grad(output.sum(), input)[0].dtype == dtype


def test_autocast_sets_output_dtype(device, half_dtype):
    tensors, steps = create_operands(device)
    with torch.autocast(device, half_dtype):
        output, *grads = compute_output_and_grads(deform_conv2d, tensors, steps)
    assert output.dtype == half_dtype
    assert all(grad.dtype == torch.float32 for grad in grads)
    assert_close(output.float(), deform_conv2d(**tensors, **steps), rtol=0.02, atol=0.05)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30, -1e30])
def test_non_finite_offset_affects_only_its_output(device, value):
    tensors, steps = create_operands(device)
    expected = deform_conv2d(**tensors, **steps)
    tensors["offset"].data[0, :, 1, 1] = value
    output, *_ = compute_output_and_grads(deform_conv2d, tensors, steps)
    if abs(value) == 1e30:
        assert_close(output[0, :, 1, 1], tensors["bias"])
    else:
        assert output[0, :, 1, 1].isnan().all()
    assert_close(output[:, :, 0], expected[:, :, 0])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("offset", (2, 36, 3, 4), r"\[2, 36, 3, 5\].*got \[2, 36, 3, 4\]"),
        ("offset", (2, 35, 3, 5), r"got \[2, 35, 3, 5\]"),
        ("mask", (2, 6, 3, 5), r"mask must be \[2, 18, 3, 5\].*got \[2, 6, 3, 5\]"),
        ("weight", (4, 5, 3, 2), r"got \[4, 5, 3, 2\]"),
        ("weight", (3, 6, 3, 2), "does not divide its 3 filters"),
        ("bias", (3,), r"bias must be \[4\], got \[3\]"),
        ("input", (2, 12, 5, 1), "smaller than the kernel"),
    ],
)
def test_invalid_shape_raises_with_expected_and_actual(name, shape, message):
    tensors, steps = create_operands("cpu")
    with pytest.raises(ValueError, match=message):
        deform_conv2d(**tensors | {name: torch.zeros(shape)}, **steps)


def test_missing_offset_raises():
    tensors, steps = create_operands("cpu")
    with pytest.raises(ValueError, match="offset must be a tensor, got NoneType"):
        deform_conv2d(**tensors | dict(offset=None), **steps)


def test_one_element_sequence_applies_to_both_axes():
    tensors, steps = create_operands("cpu", stride=(2, 2))
    actual = deform_conv2d(**tensors, **steps | dict(stride=(2,)))
    assert_close(actual, deform_conv2d(**tensors, **steps))


def test_mixed_devices_raise():
    tensors, steps = create_operands("cpu")
    with pytest.raises(ValueError, match="offset is on meta, but input is on cpu"):
        deform_conv2d(**tensors | dict(offset=tensors["offset"].to("meta")), **steps)


@pytest.mark.parametrize("sum_bytes", [64, 256])  # The values for AVX2 and AVX-512.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("filters", [1, 17, 70])
def test_any_filter_count_matches_at_each_vector_width(sum_bytes, dtype, filters, monkeypatch):
    for module in ("conv_forward", "conv_backward"):
        monkeypatch.setattr(f"mmdeform.ops.kernels.cpu.{module}.SUM_BYTES", sum_bytes)
    shape = dict(channels=128, groups=1, offset_groups=1, filters=filters)
    tensors, steps = create_operands("cpu", size=(21, 13), dtype=dtype, **shape)
    tensors["weight"].data /= 10
    assert_matches_torchvision(tensors, steps)


@given_choices(
    channels=[6, 48, 192], offset_groups=[1, 3, 6], batch=[1, 3], modulated=[False, True]
)
def test_depthwise_matches_torchvision(device, channels, offset_groups, batch, modulated):
    shape = dict(channels=channels, groups=channels, offset_groups=offset_groups, filters=1)
    tensors, steps = create_operands(device, batch, **shape)
    if not modulated:
        del tensors["mask"]
    assert_matches_torchvision(tensors, steps)
