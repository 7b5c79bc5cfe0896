"""Compile serial kernels, and run them in parallel on torch's OpenMP threads.

torch's OpenMP threads spin for milliseconds after each operation, so a second pool would compete
for the cores. Numba's own threading layers abort on concurrent calls or in a forked child.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from numba.extending import register_jitable
from torch import Tensor

from .simd import CACHE_LINE_LANES

type Ints = tuple[int, ...]
type Decorator = Callable[[Callable], Callable]
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_torch_library = ctypes.CDLL(torch._C.__file__)
_parent_process = os.getpid()
_HUGE_PAGE_THRESHOLD = 4 << 20  # NumPy's threshold, in bytes.

# For functions that only kernels call. LLVM inlines them, because Numba's inlining compiles slowly.
jit_inline: Decorator = register_jitable(forceinline=True, error_model="numpy")
jit_subroutine: Decorator = register_jitable(error_model="numpy")
# For a subroutine that allocates nothing. It skips the atomic reference counts that threads share.
jit_uncounted: Decorator = register_jitable(error_model="numpy", _nrt=False)


class _FaultTolerantCache(FunctionCache):
    """A Numba cache in which a corrupt file or a full disk only causes a recompilation."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def jit_kernel[Function](function: Function) -> Function:
    """Compile `function` on first call, with a disk cache if a cache directory is writable."""
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # No cache directory is writable.
        compiled._cache = _FaultTolerantCache(function)
    return compiled


def to_flat_array(tensor: Tensor) -> np.ndarray:
    """Return a view of the memory of `tensor`, from its first element to its last."""
    if not tensor.is_contiguous():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        tensor = tensor.as_strided([last + 1], [1])
    return tensor.numpy().ravel()


def to_flat_array_or_empty(tensor: Tensor | None, like: np.ndarray) -> np.ndarray:
    """Return `tensor` as a flat array, or an empty array for None, so a kernel compiles once."""
    return like[:0] if tensor is None else to_flat_array(tensor)


def create_zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return dense zeros with the dtype of `like`, aligned to a cache line.

    NumPy requests huge pages and torch does not, which makes torch's first write to a large
    allocation up to seven times slower.
    """
    byte_count = math.prod(shape) * like.element_size()
    if byte_count < _HUGE_PAGE_THRESHOLD:
        return like.new_zeros(shape)
    buffer = np.zeros(byte_count + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return torch.from_numpy(buffer[start : start + byte_count]).view(like.dtype).view(shape)


def get_thread_count(multiply_add_count: int) -> int:
    """Return the number of threads for a workload of `multiply_add_count` operations.

    Return 1 for a small workload, and in a forked child, where OpenMP's threads do not exist.
    """
    is_parallel = multiply_add_count > 1 << 17 and os.getpid() == _parent_process
    return torch.get_num_threads() if is_parallel else 1


def split_range(total: int, parts: int, unit: int = 1) -> list[tuple[int, int]]:
    """Split `range(total)` into at most `parts` (start, stop) ranges aligned to `unit`."""
    boundaries = [total // unit * part // parts * unit for part in range(parts)] + [total]
    return [(start, stop) for start, stop in itertools.pairwise(boundaries) if stop > start]


def partition_channels(
    slices: int, depth: int, threads: int
) -> list[tuple[int, int, int, int, int]]:
    """Return disjoint tasks: (slice start, slice stop, channel start, channel stop, part)."""
    channels = split_range(depth, -(-threads // slices), CACHE_LINE_LANES)
    return [
        (*slice_range, *channel_range, part)
        for slice_range in split_range(slices, threads)
        for part, channel_range in enumerate(channels)
    ]


def run_tasks(
    function: Callable[..., None], tasks: Sequence[tuple[int, ...]], *shared: object
) -> None:
    """Call `function(task, *shared)` for every task."""
    if not tasks:
        return
    if len(tasks) == 1:
        return function(tasks[0], *shared)
    pending, errors = iter(tasks), []

    def run_pending(_: object = None) -> None:
        try:
            for task in pending:
                function(task, *shared)
        except Exception as error:
            errors.append(error)

    threads = torch.get_num_threads()
    if hasattr(_torch_library, "GOMP_parallel_start"):
        worker = _Worker(run_pending)
        try:
            _torch_library.GOMP_parallel_start(worker, None, threads)
            run_pending()
        finally:
            _torch_library.GOMP_parallel_end()
    else:  # Windows has another OpenMP interface.
        list(_get_thread_pool(threads).map(run_pending, range(threads)))
    if errors:
        raise errors[0]


@functools.lru_cache(maxsize=1)
def _get_thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "mmdeform")
