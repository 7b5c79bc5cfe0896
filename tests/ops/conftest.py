import contextlib

import operator_helpers
import pytest
import torch

from mmdeform.ops import use_backend


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def speed_up_interpreter():
    """Patch `triton.language` once per launch, and not again in every nested call."""
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_language_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_with_new_scopes(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = launch_with_new_scopes


def patch_interpreter_scalars():
    """Fix Triton 3.6, which calls `int` on a one-element array. NumPy 2.5 rejects that call."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index


@pytest.fixture(scope="session")
def triton_device():
    """Return the device for Triton. In the interpreter, use large tiles to run fewer programs."""
    gpu = pytest.importorskip("mmdeform.ops.kernels.gpu")
    if torch.cuda.is_available():
        return "cuda"
    speed_up_interpreter()
    patch_interpreter_scalars()
    gpu.gather.WARP_COUNT = gpu.scatter.MIN_WARP_COUNT = 32
    gpu.scatter.LINK_BLOCK = 2048
    gpu.pooling.TILE, gpu.pooling.POSITION_SENSITIVE_TILE = (32, 4, 4, 64), (1024, 4, 4, 1)
    return "cpu"


@pytest.fixture(params=["numba", "portable", "torchvision", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend, request, monkeypatch):
    """Force `backend` for one test, and return the device for its tensors."""
    device = "cuda" if torch.cuda.is_available() and backend != "numba" else "cpu"
    if backend == "triton":
        device = request.getfixturevalue("triton_device")
        monkeypatch.setattr(operator_helpers, "MAX_EXAMPLES", 6)
    with use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield device


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def half_dtype(request, backend, device):
    if (backend, device, request.param) == ("triton", "cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no bfloat16 atomics")
    return request.param


@pytest.fixture
def deterministic_algorithms():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)
        yield
