"""Select the backend for an operator call, and fall back when Triton is unusable."""

import contextlib
import enum
import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
from torch import Tensor

from . import self_test
from .common import OperatorType, disable_autocast, get_compute_dtype

AUTOMATIC = "auto"
TRITON_DEVICE_TYPE = "cuda"
_logger = logging.getLogger("mmdeform")


class Backend(enum.StrEnum):
    NUMBA = "numba"
    TRITON = "triton"
    TORCHVISION = "torchvision"
    PORTABLE = "portable"


_MODULE_NAMES = {
    Backend.NUMBA: "cpu",
    Backend.TRITON: "gpu",
    Backend.TORCHVISION: "torchvision_ops",
    Backend.PORTABLE: "portable",
}
_thread_state = threading.local()
_is_triton_disabled = False


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force backend `name` for this thread's operator calls in the block and their gradients."""
    if name not in Backend:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(Backend)}")
    previous, _thread_state.backend = get_requested_backend(), str(name)
    try:
        yield
    finally:
        _thread_state.backend = previous


def get_requested_backend() -> str:
    return getattr(_thread_state, "backend", AUTOMATIC)


@functools.cache
def load_backend(backend: Backend) -> ModuleType:
    """Import `backend` on first use, so that an unused compiler is never loaded."""
    return importlib.import_module(f"{__package__}.kernels.{_MODULE_NAMES[backend]}")


def select_backend(operator_type: OperatorType, requested: str, *tensors: Tensor | None) -> Backend:
    """Return the backend for `tensors`. `tensors[0]` must be the operator's input."""
    device, dtype = tensors[0].device, tensors[0].dtype  # type: ignore[union-attr]
    device_type, is_float64 = device.type, get_compute_dtype(*tensors) == torch.float64
    if requested != AUTOMATIC:
        backend = Backend(requested)
        _validate_device(backend, device)
    elif (
        device_type == TRITON_DEVICE_TYPE
        and not is_float64
        and not _is_triton_disabled
        and _passes_self_test(operator_type, dtype, device)
    ):
        return Backend.TRITON
    elif device_type == "cpu":
        return Backend.NUMBA
    else:
        backend = Backend.TORCHVISION if _torchvision_supports(device_type) else Backend.PORTABLE
    if backend == Backend.TRITON and is_float64:
        return Backend.PORTABLE
    if backend == Backend.TORCHVISION and torch.are_deterministic_algorithms_enabled():
        return Backend.PORTABLE
    return backend


def run_kernel[Result](
    operator_type: OperatorType,
    requested: str,
    tensors: tuple[Tensor | None, ...],
    call: Callable[[ModuleType], Result],
) -> Result:
    """Return `call(module)` for the selected backend module.

    If Triton fails and `requested` is "auto", disable Triton and retry with another backend.
    """
    backend = select_backend(operator_type, requested, *tensors)
    try:
        with disable_autocast():
            return call(load_backend(backend))
    except (torch.OutOfMemoryError, torch.AcceleratorError, ValueError):
        raise
    except Exception as error:
        if backend != Backend.TRITON or requested != AUTOMATIC:
            raise
        _disable_triton(error)
    return run_kernel(operator_type, requested, tensors, call)


def _validate_device(backend: Backend, device: torch.device) -> None:
    if backend == Backend.NUMBA and device.type != "cpu":
        raise ValueError(f"backend 'numba' requires CPU tensors, got tensors on {device}")
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if backend == Backend.TRITON and device.type != "cuda" and not is_interpreted:
        raise ValueError(f"backend 'triton' requires CUDA tensors, got tensors on {device}")


@functools.cache
def _torchvision_supports(device_type: str) -> bool:
    importlib.import_module("torchvision")
    key = torch._C._dispatch_key_for_device(device_type)
    names = "torchvision::_deform_conv2d_backward", "torchvision::_roi_align_backward"
    return all(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names)


@functools.cache
def _passes_self_test(
    operator_type: OperatorType, dtype: torch.dtype, device: torch.device
) -> bool:
    try:
        # A new thread does not inherit the caller's autocast, grad mode and dispatch modes.
        with ThreadPoolExecutor(1) as executor:
            arguments = load_backend(Backend.TRITON), operator_type, dtype, device
            passed = executor.submit(self_test.run_cached_self_test, *arguments).result()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _disable_triton(error)
        return False
    if not passed:
        _logger.warning(
            f"The Triton kernel for {operator_type.name.lower()} in {dtype} failed its self-test "
            f"on {device}; falling back to torchvision and torch."
        )
    return passed


def _disable_triton(error: Exception) -> None:
    """Stop selecting Triton for the rest of this process."""
    global _is_triton_disabled
    _is_triton_disabled = True
    cause = " ".join(str(error).split())[:200]
    _logger.warning(f"Triton is unavailable ({cause}); falling back to torchvision and torch.")
