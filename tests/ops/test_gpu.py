"""The Triton backend's launches, determinism and compilation. Some tests require a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from operator_cases import create_case, for_each_operator
from operator_helpers import append_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mmdeform import ops
from mmdeform.ops import dispatch

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
# Forward, and with backward.
MAX_LAUNCHES = dict(
    deform_conv2d=(5, 12),
    deform_roi_pool=(3, 8),
    deform_ps_roi_pool=(3, 8),
    deform_attention=(1, 4),
    deform_aggregate=(1, 4),
)


class LaunchCounter(TorchDispatchMode):
    """A dispatch mode that counts torch operations, except views and allocations."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        self.count += not (function.is_view or "empty" in name or name.startswith("set_"))
        return function(*args, **(kwargs or {}))


@for_each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_launch_count_is_within_limit(name, dtype, triton_device, monkeypatch):
    from mmdeform.ops.kernels.gpu.launch import Kernel

    case, counter, launch = create_case(name, triton_device, dtype), LaunchCounter(), Kernel.launch

    def count_launch(*args):
        counter.count += 1
        with _disable_current_modes():
            launch(*args)

    monkeypatch.setattr(Kernel, "launch", count_launch)
    monkeypatch.setattr(dispatch, "_requires_dispatcher", lambda tensors: False)
    with ops.use_backend("triton"):
        grad = torch.ones_like(case.run())
        counter.count = 0
        with counter:
            output = case.run()
            forward_count = counter.count
            torch.autograd.grad(output, case.inputs, grad)
    assert 0 < forward_count <= MAX_LAUNCHES[name][0]
    assert forward_count < counter.count <= MAX_LAUNCHES[name][1]


@for_each_operator
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_deterministic_gradient_matches_portable(
    name, scale, triton_device, deterministic_algorithms
):
    case = create_case(name, triton_device)
    results = []
    for backend in ("triton", "portable"):
        with ops.use_backend(backend):
            grads = append_gradients(case.run() * scale, *case.inputs)
        results.append([grad / scale for grad in grads])
    assert_close(*results, rtol=5e-3, atol=5e-3)  # cuDNN may use TF32.


@for_each_operator
def test_deterministic_gradient_propagates_nan(name, triton_device, deterministic_algorithms):
    case = create_case(name, triton_device)
    with ops.use_backend("triton"):
        assert append_gradients(case.run() * torch.nan, *case.inputs)[1].isnan().any()


@for_each_operator
def test_int64_indices_give_same_result(name, triton_device, monkeypatch):
    case = create_case(name, triton_device)
    with ops.use_backend("triton"):
        expected = append_gradients(case.run(), *case.inputs)
        monkeypatch.setattr("mmdeform.ops.kernels.gpu.launch.MAX_INT32", 0)
        assert_close(append_gradients(case.run(), *case.inputs), expected)


def test_kernels_compile_for_real_gpus_without_spills(triton_device):
    script, environment = Path(__file__).with_name("compile_ahead.py"), dict(TRITON_INTERPRET="0")
    command = [sys.executable, script, "80", "89", "90"]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    records = [json.loads(line) for line in output.splitlines()]
    assert {record["architecture"] for record in records} == {80, 89, 90}
    for record in records:
        assert record["spill_bytes"] == 0 and record["shared_bytes"] <= 48 * 1024, record
        if record["name"] in ("gather_kernel", "reduce_kernel"):
            assert record["has_16_byte_loads"], record
        if (record["name"], record["architecture"]) == ("reduce_kernel", 90):
            assert record["has_vector_atomics"], record


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deterministic_mode_repeats_bitwise(dtype, deterministic_algorithms):
    def create_tensor(*shape):
        return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)

    input, offset, weight = (
        create_tensor(2, 64, 40, 50),
        create_tensor(2, 18, 40, 50),
        create_tensor(64, 64, 3, 3),
    )
    rois = torch.rand(500, 5, device="cuda") * torch.tensor([0, 20, 20, 50, 40], device="cuda")
    bin_offset, mask = create_tensor(500, 2, 7, 7), create_tensor(2, 40, 50, 9)

    def run_model():
        features = ops.deform_conv2d(input, offset, weight, padding=1)
        operands = features.permute(0, 2, 3, 1), offset.permute(0, 2, 3, 1), mask
        features = ops.deform_aggregate(*operands, 3, padding=1).permute(0, 3, 1, 2)
        output = ops.deform_roi_pool(features, rois, bin_offset, 7)
        return append_gradients(output, input, offset, weight, bin_offset, mask)

    with ops.use_backend("triton"):
        assert_close(run_model(), run_model(), rtol=0, atol=0)


@requires_gpu
@for_each_operator
def test_default_backend_is_triton_and_replays_in_cuda_graph(name, caplog):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        case = create_case(name, "cuda")
        grad = torch.ones_like(case.run())

        def run_step():
            output = case.run()
            return output.detach(), *torch.autograd.grad(output, case.inputs, grad)

        run_step()
        with torch.cuda.graph(graph, stream=stream):  # A host synchronization would fail here.
            actual = run_step()
        case.inputs[1].data.mul_(0.5)
        graph.replay()
        assert_close(actual, run_step())
    assert not caplog.messages


@requires_gpu
@for_each_operator
def test_inductor_matches_eager(name):
    case = create_case(name, "cuda")
    actual = append_gradients(
        torch.compile(case.function, fullgraph=True)(*case.inputs), *case.inputs
    )
    assert_close(actual, append_gradients(case.run(), *case.inputs))


@requires_gpu
def test_convolution_beyond_2_to_31_column_elements_matches_standard():
    input = torch.randn(32, 128, 256, 256, device="cuda", dtype=torch.float16, requires_grad=True)
    weight = torch.randn(8, 128, 3, 3, device="cuda", dtype=torch.float16) / 30
    actual = ops.deform_conv2d(input, input.new_zeros(32, 18, 256, 256), weight, padding=1)
    expected = torch.conv2d(input, weight, padding=1)
    assert_close(
        append_gradients(actual, input), append_gradients(expected, input), rtol=0.01, atol=0.01
    )


@requires_gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("deform_roi_pool(ones(1, 8, 4, 4), ones(1, 5), None, 2)", "batch index is out of range"),
        (
            "deform_attention(ones(1, 9, 1, 8), ones(1, 2).long(), ones(1, 1, 1, 1, 1, 2), "
            "ones(1, 1, 1, 1, 1))",
            "spatial_shapes must be positive",
        ),
    ],
)
def test_invalid_values_fail_device_assertion(call, message):
    setup = "from torch import *; from mmdeform.ops import *; set_default_device('cuda')"
    command = [sys.executable, "-c", f"{setup}\nwith use_backend('triton'): {call}.cpu()"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and message in result.stdout + result.stderr
