"""Backend selection and fallbacks, tested with CPU tensors and Triton's interpreter."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operator_cases import create_case
from operator_helpers import append_gradients
from torch.profiler import profile
from torch.testing import assert_close

from mmdeform.ops import Backend, backends, deform_ps_roi_pool, self_test, use_backend
from mmdeform.ops.common import OperatorType


@pytest.fixture
def fake_gpu(triton_device, monkeypatch, tmp_path):
    if triton_device != "cpu":
        pytest.skip("requires Triton's interpreter")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(backends, "TRITON_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(backends, "_is_triton_disabled", False)
    monkeypatch.setattr(logging.getLogger("mmdeform"), "parent", logging.root)
    monkeypatch.setattr(self_test, "get_gpu_model", lambda device: ("Test GPU", (8, 0)))
    yield backends.load_backend(Backend.TRITON)
    backends._passes_self_test.cache_clear()


def select_backend_uncached(operator_type, dtype=torch.float32):
    backends._passes_self_test.cache_clear()
    return backends.select_backend(operator_type, backends.AUTOMATIC, torch.zeros(1, dtype=dtype))


def assert_falls_back_with_one_warning(caplog, cause, name="deform_roi_pool"):
    case = create_case(name)
    with use_backend("portable"):
        expected = append_gradients(case.run(), *case.inputs)
    for _ in range(2):
        assert_close(append_gradients(case.run(), *case.inputs), expected, rtol=1e-4, atol=1e-4)
    (message,) = caplog.messages
    assert cause in message and "falling back" in message and "\n" not in message


def raise_missing_compiler(*args):
    raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")


@pytest.mark.parametrize("operator_type", OperatorType)
def test_self_test_passes_once_and_preserves_random_state(
    operator_type, fake_gpu, monkeypatch, caplog
):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert select_backend_uncached(operator_type) == Backend.TRITON
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(self_test, "run_self_test", None)
    assert select_backend_uncached(operator_type) == Backend.TRITON
    assert select_backend_uncached(operator_type, torch.float64) != Backend.TRITON
    assert not caplog.messages


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("error", [None, "one element", "scale"])
def test_self_test_detects_small_errors(dtype, error, monkeypatch):
    kernels = backends.load_backend(Backend.NUMBA)
    backward = kernels.run_attention_backward

    def corrupt_gradient(*args):
        grads = backward(*args)
        if error == "one element":
            grads[0][1, 5, 2, 7] += 0.2 * grads[0].std()
        elif error == "scale":
            grads[2].mul_(1 + max(1e-4, 2 * torch.finfo(dtype).eps))
        return grads

    monkeypatch.setattr(kernels, "run_attention_backward", corrupt_gradient)
    passed = self_test.run_self_test(kernels, OperatorType.ATTENTION, dtype, torch.device("cpu"))
    assert passed == (error is None)


def test_failed_self_test_falls_back(fake_gpu, monkeypatch, caplog):
    monkeypatch.setattr(fake_gpu, "run_pooling", lambda output, *args: output.zero_())
    assert_falls_back_with_one_warning(caplog, "failed its self-test")


def test_cached_result_is_ignored_for_another_gpu_or_corrupt_file(fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "run_self_test", lambda *args: False)
    assert select_backend_uncached(OperatorType.POOLING) != Backend.TRITON
    monkeypatch.setattr(self_test, "run_self_test", lambda *args: True)
    assert select_backend_uncached(OperatorType.POOLING) != Backend.TRITON
    (path,) = (tmp_path / "mmdeform/self_tests").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "get_gpu_model", lambda device: ("New GPU", (9, 0)))
        assert select_backend_uncached(OperatorType.POOLING) == Backend.TRITON
    path.write_bytes(b"\xff")
    assert select_backend_uncached(OperatorType.POOLING) == Backend.TRITON


def test_missing_triton_falls_back(fake_gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back_with_one_warning(caplog, "triton")


def test_gpu_before_sm_70_falls_back(fake_gpu, monkeypatch, caplog):
    monkeypatch.setattr(self_test, "get_gpu_model", lambda device: ("Old GPU", (6, 1)))
    assert_falls_back_with_one_warning(caplog, "Old GPU is older than sm_70")


def test_missing_compiler_falls_back_and_is_not_cached(fake_gpu, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(fake_gpu.launch.Kernel, "launch", raise_missing_compiler)
    assert_falls_back_with_one_warning(caplog, "C compiler")
    assert not (tmp_path / "mmdeform").exists()


@pytest.mark.parametrize("function", ["run_convolution", "run_convolution_backward"])
def test_launch_failure_after_self_test_falls_back(function, fake_gpu, monkeypatch, caplog):
    monkeypatch.setattr(self_test, "run_self_test", lambda *args: True)
    monkeypatch.setattr(fake_gpu, function, raise_missing_compiler)
    assert_falls_back_with_one_warning(caplog, "C compiler", "deform_conv2d")


def test_deterministic_mode_replaces_torchvision_by_portable(deterministic_algorithms):
    selected = backends.select_backend(OperatorType.POOLING, "torchvision", torch.zeros(1))
    assert selected == Backend.PORTABLE


def test_use_backend_is_local_to_its_thread():
    with use_backend("portable"), ThreadPoolExecutor(1) as executor:
        assert executor.submit(backends.get_requested_backend).result() == backends.AUTOMATIC
        assert backends.get_requested_backend() == "portable"


def test_use_backend_applies_to_compiled_functions(monkeypatch):
    case, selected, select = create_case("deform_conv2d"), [], backends.select_backend
    monkeypatch.setattr(
        backends, "select_backend", lambda *args: selected.append(select(*args)) or selected[-1]
    )
    compiled = torch.compile(case.function, fullgraph=True, backend="eager")
    compiled(*case.inputs)
    with use_backend("portable"):
        output = compiled(*case.inputs)
    output.sum().backward()
    assert selected == [Backend.NUMBA, Backend.PORTABLE, Backend.PORTABLE]


def test_torchvision_pooling_call_count_is_independent_of_box_size():
    def count_calls(size):
        input, offset = torch.randn(1, 8, 64, 64), torch.randn(3, 2, 2, 2)
        rois = torch.tensor([[0.0, 1, 1, size, size]] * 3)
        tensors = input.requires_grad_(), offset.requires_grad_()
        with use_backend("torchvision"), profile() as profiler:
            append_gradients(deform_ps_roi_pool(input, rois, offset, 2), *tensors)
        return sum("roi_align" in event.name for event in profiler.events())

    assert 0 < count_calls(4) == count_calls(60)
