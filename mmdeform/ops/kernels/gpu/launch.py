"""Launch Triton kernels with little host overhead."""

import inspect
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import triton
from torch import Tensor

MAX_INT32 = 2**31 - 1


class Constants(Protocol):
    """The hashable compile-time argument that every kernel takes last."""

    @property
    def warp_count(self) -> int: ...


class Kernel:
    """A kernel whose parameters are pointers, then int64 sizes, then one `Constants`.

    Triton's dispatch takes longer than most of these kernels run. Sizes are never specialized, so
    `launch` looks up the compiled kernel by device, constants, pointer types and alignment.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [each.name for each in parameters if each.annotation is triton.language.int64]
        self.function = triton.jit(function, do_not_specialize=sizes)
        self.compiled: dict[tuple[object, ...], triton.compiler.CompiledKernel] = {}

    def run_jit(
        self,
        program_count: int,
        tensors: Sequence[Tensor | None],
        sizes: Sequence[int],
        constants: Constants,
        warmup: bool = False,
    ) -> triton.compiler.CompiledKernel:
        """Compile the kernel if necessary, and run it with Triton's JIT unless `warmup` is set."""
        options = dict(num_warps=constants.warp_count, num_stages=1, enable_fp_fusion=True)
        # `debug` enables `device_assert`, and by default also a check of every integer operation.
        options.update(debug=True, sanitize_overflow=False)
        if not triton.knobs.runtime.interpret:
            # Without a higher limit, ptxas spills to keep a one-warp kernel at 128 registers.
            target = triton.runtime.driver.active.get_current_target()
            if target.backend == "cuda" and constants.warp_count == 1:
                options.update(maxnreg=168)
            # Triton 3.6 accepts a field as a tile size only if it is a `constexpr`.
            constants = constants._make(map(triton.language.constexpr, constants))  # type: ignore[attr-defined, call-overload]
        arguments = *tensors, *sizes, constants
        return self.function.run(*arguments, grid=(program_count,), warmup=warmup, **options)

    def launch(
        self,
        program_count: int,
        tensors: Sequence[Tensor | None],
        sizes: Sequence[int],
        constants: Constants,
    ) -> None:
        """Launch `program_count` programs on the current stream of the device of `tensors[0]`."""
        if not program_count:
            return
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(program_count, tensors, sizes, constants)
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = (
            device,
            constants,
            *[None if tensor is None else tensor.dtype for tensor in tensors],
            *[pointer and pointer % 16 for pointer in pointers],
        )
        if (compiled := self.compiled.get(key)) is not None:
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[program_count, 1, 1](*pointers, *sizes, constants, stream=stream)
            return
        compiled = self.run_jit(program_count, tensors, sizes, constants)
        if device >= 0:  # Triton's interpreter, which takes CPU tensors, compiles nothing.
            self.compiled[key] = compiled


def needs_int64(*element_counts: int) -> bool:
    """Return whether an index into any of `element_counts`, with padding, may overflow int32."""
    return max(element_counts) > MAX_INT32 // 2


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_2(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()
