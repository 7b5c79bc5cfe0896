"""Threads, processes, memory and the kernel cache."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile
from torch.testing import assert_close

from mmdeform.ops import deform_conv2d, deform_ps_roi_pool, deform_roi_pool
from mmdeform.ops.kernels.cpu import conv_forward, launch, layout, tiled_backward


def run_forward(_=None):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 64, 24, 24), (1, 18, 24, 24), (64, 64, 3, 3), (50, 2, 7, 7)
    tensors = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    rois = torch.tensor([[0.0, 2, 3, 20, 18]]).expand(50, 5)
    features = deform_conv2d(*tensors[:3], padding=1)
    sensitive = deform_ps_roi_pool(features[:, :49].repeat(1, 4, 1, 1), rois, tensors[3], 7)
    output = torch.cat([deform_roi_pool(features, rois, tensors[3], 7), sensitive], 1)
    return output, tensors


def run_step(_=None):
    output, tensors = run_forward()
    return output.detach(), *torch.autograd.grad(output.square().sum(), tensors)


@pytest.fixture(autouse=True)
def set_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_are_bitwise_equal_across_calling_threads():
    expected = run_step()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(run_step, range(6)):
            assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_thread_count_is_used_and_unchanged(set_thread_count, count):
    expected = run_step()
    set_thread_count(count)
    thread_ids, barrier = set(), threading.Barrier(count, timeout=30)
    launch.run_tasks(
        lambda task: (thread_ids.add(threading.get_ident()), barrier.wait()), [()] * 2 * count
    )
    assert len(thread_ids) == count
    for result, expected_tensor in zip(run_step(), expected):
        assert_close(
            result, expected_tensor, rtol=1e-4, atol=1e-5 * float(expected_tensor.abs().max())
        )
    assert torch.get_num_threads() == count


def test_thread_pool_replaces_missing_openmp(monkeypatch):
    expected = run_step()
    monkeypatch.setattr(launch, "_torch_library", None)
    assert_close(run_step(), expected, rtol=0, atol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_operators_run_in_forked_workers():
    expected = run_step()[0]
    # torch rejects a backward pass in a forked child if the parent has started autograd threads.
    collate = torch.no_grad()(run_forward)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    assert_close([result[0] for result in loader], [expected] * 2, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("groups", [1, 2])
def test_scratch_memory_is_bounded_by_tile_size(monkeypatch, groups):
    monkeypatch.setattr(tiled_backward, "MAX_TILE_ELEMENTS", 1 << 16)
    input, weight = (
        torch.randn(1, 64, 64, 64, requires_grad=True),
        torch.randn(8, 64 // groups, 3, 3),
    )
    with profile(profile_memory=True) as profiler:
        deform_conv2d(input, torch.zeros(1, 18, 64, 64), weight, padding=1).sum().backward()
    allocations = [
        e.cpu_memory_usage for e in profiler.events() if e.name.startswith("aten::empty")
    ]
    # The full column matrix is 9 times the input size. Each of the 2 threads has an input gradient.
    assert input.nbytes <= max(allocations) <= 2 * input.nbytes


def test_kernels_are_cached_on_disk():
    run_step()
    reloaded = launch.jit_kernel(conv_forward._convolve_items.py_func)
    reloaded.compile(conv_forward._convolve_items.signatures[0])
    assert reloaded.stats.cache_hits and not reloaded.stats.cache_misses


def test_kernels_compile_without_writable_cache(monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    monkeypatch.setattr(
        numba.core.caching._CacheLocator, "ensure_cache_path", raise_permission_error
    )
    assert launch.jit_kernel(lambda x: x + 1)(1) == 2


@given(
    source_order=st.permutations(range(5)),
    target_order=st.permutations(range(5)),
    step=st.integers(1, 2),
)
def test_copy_is_exact_between_any_strides(source_order, target_order, step):
    shape = 3, 37, 1, 19, 21

    def create_strided_tensor(order):
        wider = torch.randn([step * shape[axis] + 1 for axis in order])
        return wider[(slice(1, None, step),) * 5].permute(torch.tensor(order).argsort().tolist())

    source, target = create_strided_tensor(source_order), create_strided_tensor(target_order)
    assert torch.equal(layout.copy_tensor(target, source), source)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_corrupt_cache_is_rebuilt(pattern, kept_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def add_one(x):
        return x + 1

    launch.jit_kernel(add_one)(1)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert launch.jit_kernel(add_one)(1) == 2
    reloaded = launch.jit_kernel(add_one)
    assert reloaded(1) == 2 and reloaded.stats.cache_hits
