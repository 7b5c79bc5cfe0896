"""Compare the Triton kernels with `portable` on the current GPU, before their first use.

The result is cached on disk per GPU model, dtype, kernel source and library versions. An error is
not cached, because installing a compiler may fix it.
"""

import contextlib
import hashlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import platformdirs
import torch
from torch import Tensor

from ..utils.atomic_write import write_atomically
from .common import Argument, OperatorType, PoolingOptions, Window
from .kernels import portable

_MIN_CAPABILITY = 7, 0  # On an older GPU, Triton's compiler may terminate the process.
_RESULTS = {True: b"passed", False: b"failed"}
# Limits of the relative L2 error. A single element may have `_ELEMENT_FACTOR` times this error.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_ELEMENT_FACTOR = 6


def _create_cases(operator_type: OperatorType, dtype: torch.dtype) -> Iterator[list[Argument]]:
    """Yield backend arguments for `operator_type`, with odd sizes and out-of-bounds samples."""
    generator = torch.Generator().manual_seed(0)
    window = Window((3, 2), (2, 1), (1, 0), (1, 2))

    def generate_values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def generate_coordinates(*shape: int) -> Tensor:
        """Return multiples of 1/8, so that every backend selects the same corners."""
        return (generate_values(*shape) * 16).round() / 8

    if operator_type == OperatorType.CONVOLUTION:
        offset, mask = generate_coordinates(2, 24, 7, 15), generate_values(2, 12, 7, 15)
        for weight in (generate_values(40, 48, 3, 2), generate_values(48, 1, 3, 2)):
            input, bias = generate_values(2, 48, 13, 17), generate_values(len(weight))
            yield [input, offset, weight, bias, mask, window]
    elif operator_type == OperatorType.POOLING:
        corner, extent = (
            generate_coordinates(9, 2).float() * 4 + 8,
            generate_coordinates(9, 2).abs() * 12,
        )
        rois = torch.cat([torch.arange(9)[:, None] % 2, corner, corner + extent], 1)
        for sampling_ratio, position_sensitive in ((0, False), (2, True)):
            tensors = generate_values(2, 48, 13, 17), rois, generate_values(9, 4, 2, 4)
            yield [*tensors, PoolingOptions((2, 4), 0.5, sampling_ratio, 0.1, position_sensitive)]
    elif operator_type == OperatorType.ATTENTION:
        shapes, locations = torch.tensor([[9, 13], [5, 7]]), generate_coordinates(2, 67, 3, 2, 4, 2)
        yield [
            generate_values(2, 152, 3, 32),
            shapes,
            locations / 8 + 0.5,
            generate_values(2, 67, 3, 2, 4),
        ]
    else:
        offset, mask = generate_coordinates(2, 7, 15, 36), generate_values(2, 7, 15, 18)
        yield [generate_values(2, 13, 17, 48), offset, mask, window._replace(offset_scale=2.0)]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    error, scale = (actual.cpu() - expected).abs(), expected.square().mean().sqrt()
    is_elementwise_close = (error <= _ELEMENT_FACTOR * tolerance * (expected.abs() + scale)).all()
    return bool(is_elementwise_close and error.norm() <= tolerance * expected.norm())


def run_self_test(
    backend: ModuleType, operator_type: OperatorType, dtype: torch.dtype, device: torch.device
) -> bool:
    """Return whether the outputs and gradients of `backend` match those of `portable`."""
    tolerance, definition = _TOLERANCES[dtype], portable.DEFINITIONS[operator_type]
    if operator_type == OperatorType.CONVOLUTION:  # cuDNN may round to TF32, which has 10 bits.
        tolerance = max(tolerance, _TOLERANCES[torch.float16])
    # On a GPU, run each case twice: the first launch compiles, and the second uses the cache.
    for case in [*_create_cases(operator_type, dtype)] * (1 if device.type == "cpu" else 2):
        tensors = [each for each in case if isinstance(each, Tensor)]
        options = case[len(tensors) :]
        # RoIs and spatial shapes have no gradient.
        needs_grad = [tensor.dim() != 2 for tensor in tensors]
        reference = [t.float() if needed else t for t, needed in zip(tensors, needs_grad)]
        output = definition(*reference, *options)
        grad = torch.arange(output.numel()).view(output.shape) % 7 - 3.0
        # The caller may be a backward pass that holds the autograd engine's worker thread.
        with torch.autograd.set_multithreading_enabled(False):
            grads = portable.compute_gradients(definition, grad, needs_grad, *reference, *options)
        arguments = *(tensor.to(device) for tensor in tensors), *options
        actual = torch.empty(output.shape, dtype=dtype, device=device)
        getattr(backend, operator_type)(actual, *arguments)
        backward = getattr(backend, f"{operator_type}_backward")
        actual_grads = backward(grad.to(device, dtype), needs_grad, *arguments)
        pairs = zip([actual, *actual_grads], [output, *grads])
        if not all(_is_close(a, b, tolerance) for a, b in pairs if b is not None):
            return False
    return True


def get_gpu_model(device: torch.device) -> tuple[str, tuple[int, int]]:
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)


def run_cached_self_test(
    backend: ModuleType, operator_type: OperatorType, dtype: torch.dtype, device: torch.device
) -> bool:
    model, capability = get_gpu_model(device)
    if capability < _MIN_CAPABILITY:
        raise RuntimeError(f"{model} is older than sm_70")
    versions = torch.__version__, importlib.import_module("triton").__version__
    digest = hashlib.sha256(repr((operator_type, dtype, model, versions)).encode())
    for source in sorted(Path(backend.__path__[0]).glob("*.py")):
        digest.update(source.read_bytes())
    path = platformdirs.user_cache_path("mmdeform") / "self_tests" / digest.hexdigest()[:32]
    with contextlib.suppress(OSError):
        if (content := path.read_bytes()) in _RESULTS.values():
            return content == _RESULTS[True]
    passed = run_self_test(backend, operator_type, dtype, device)
    with contextlib.suppress(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_RESULTS[passed])
    return passed
