"""Compile the Triton kernels for real GPUs, with the arguments that the operators pass.

This is a script because Triton cannot both interpret and compile in one process. It prints one
JSON record for each kernel and architecture on the command line.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmdeform import ops
from mmdeform.ops import backends
from mmdeform.ops.kernels.gpu.launch import Kernel

binaries = {}


def count_spill_bytes(binary):
    """Return the size of the stack frame and local memory of `binary`, which hold spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def compile_kernel(kernel, program_count, tensors, sizes, constants):
    for architecture in map(int, sys.argv[1:]):
        driver = SimpleNamespace(
            get_current_target=lambda number=architecture: GPUTarget("cuda", number, 32),
            get_current_device=lambda number=architecture: number,
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        binary = kernel.run_jit(program_count, tensors, sizes, constants, warmup=True)
        binaries[binary.hash] = binary


@ops.use_backend("triton")
def run_operators(dtype, height, width, count):
    def create_tensor(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    input, rois = create_tensor(1, 256, height, width), torch.zeros(count, 5)
    offset, mask = create_tensor(1, 18, height, width), create_tensor(1, 9, height, width)
    points = 1, count, 8, 4, 4
    levels = [(height, width)] * 4
    outputs = [
        ops.deform_conv2d(input, offset, create_tensor(256, 256, 3, 3), padding=1, mask=mask),
        ops.deform_conv2d(input, offset, create_tensor(256, 1, 3, 3), padding=1),
        ops.deform_roi_pool(input, rois, create_tensor(count, 2, 7, 7), 7),
        ops.deform_ps_roi_pool(
            input[:, :196], rois, create_tensor(count, 8, 7, 7), 7, sampling_ratio=4
        ),
        ops.deform_attention(
            create_tensor(1, 4 * height * width, 8, 32),
            levels,
            create_tensor(*points, 2),
            create_tensor(*points),
        ),
        ops.deform_aggregate(
            *(create_tensor(1, height, width, channels) for channels in (128, 72, 36)), 3, padding=1
        ),
    ]
    for output in outputs:
        output.backward(torch.zeros_like(output))


backends._validate_device = lambda *args: None  # CPU tensors replace CUDA tensors.
Kernel.launch = compile_kernel
for dtype in (torch.float32, torch.bfloat16):
    run_operators(dtype, 4, 4, 1)  # Attention has fewer points than pixels,
    run_operators(dtype, 4, 4, 16)  # and more.
    binary_count = len(binaries)
    run_operators(dtype, 3, 7, 50)
    run_operators(dtype, 5, 9, 3)
    assert len(binaries) == binary_count, "a new input size compiled a kernel"
for binary in binaries.values():
    ptx = binary.asm["ptx"]
    record = dict(
        name=binary.name,
        architecture=binary.metadata.target.arch,
        shared_bytes=binary.metadata.shared,
        has_16_byte_loads="ld.global.v4.b32" in ptx,
        has_vector_atomics=bool(re.search(r"(atom|red)\.global\S*\.v[48]\.", ptx)),
        spill_bytes=count_spill_bytes(binary),
    )
    print(json.dumps(record))
