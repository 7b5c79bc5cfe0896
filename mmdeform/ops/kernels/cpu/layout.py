"""Copy between memory formats in blocks. torch's copy misses the cache on every element."""

import itertools
import math

import numpy as np
from torch import Tensor

from .launch import (
    Ints,
    get_thread_count,
    jit_inline,
    jit_kernel,
    run_tasks,
    split_range,
    to_flat_array,
)
from .simd import TRANSPOSE_SIZE, create_lanes, transpose_square

_AXES = 6
_BLOCK = 64
_MIN_BLOCKED_ELEMENTS = 1 << 15


@jit_inline
def copy_transposed(
    target: np.ndarray,
    target_start: int,
    target_stride: int,
    source: np.ndarray,
    source_start: int,
    source_stride: int,
    rows: int,
    columns: int,
    lanes: Ints,
) -> None:
    """Copy a `rows` × `columns` matrix from `source` to its transpose in `target`."""
    size = len(lanes)
    if rows < size or columns < size:
        for j in range(columns):
            for i in range(rows):
                target[np.uint64(target_start + j * target_stride + i)] = source[
                    np.uint64(source_start + i * source_stride + j)
                ]
        return
    for top in range(0, rows, _BLOCK):
        for left in range(0, columns, _BLOCK):
            for row in range(top, min(top + _BLOCK, rows), size):
                for column in range(left, min(left + _BLOCK, columns), size):
                    # The last square of an axis overlaps the previous square.
                    i, j = min(row, rows - size), min(column, columns - size)
                    transpose_square(
                        target,
                        target_start + j * target_stride + i,
                        target_stride,
                        source,
                        source_start + i * source_stride + j,
                        source_stride,
                        lanes,
                    )


@jit_kernel
def _copy_block(
    task: Ints,
    target: np.ndarray,
    target_strides: Ints,
    source: np.ndarray,
    source_strides: Ints,
    shape: Ints,
    lanes: Ints,
) -> None:
    """Copy the block `task` from `source` to `target`.

    `target` has stride 1 on the last axis, and `source` has stride 1 on the second-to-last axis.
    """
    first_outer, last_outer, first_row, last_row, first_column, last_column = task
    target_stride, source_stride = target_strides[-2], source_strides[-1]
    for outer in range(first_outer, last_outer):
        write_index, read_index = (
            first_column * target_stride + first_row,
            first_row * source_stride + first_column,
        )
        for axis in range(_AXES - 3, -1, -1):
            outer, index = divmod(outer, shape[axis])
            write_index += index * target_strides[axis]
            read_index += index * source_strides[axis]
        rows, columns = last_row - first_row, last_column - first_column
        copy_transposed(
            target,
            write_index,
            target_stride,
            source,
            read_index,
            source_stride,
            rows,
            columns,
            lanes,
        )


def copy_tensor(target: Tensor, source: Tensor) -> Tensor:
    if target.numel() < _MIN_BLOCKED_ELEMENTS or target.dtype != source.dtype:
        return target.copy_(source)
    axes = [axis for axis in range(target.dim()) if target.shape[axis] > 1]
    source_axis, target_axis = min(axes, key=source.stride), min(axes, key=target.stride)
    is_dense = source.stride(source_axis) == target.stride(target_axis) == 1
    if source_axis == target_axis or not is_dense or target.element_size() < 4:
        return target.copy_(source)
    order = [
        *(axis for axis in axes if axis not in (source_axis, target_axis)),
        source_axis,
        target_axis,
    ]
    target_strides, source_strides, shape = (
        (1,) * (_AXES - len(order)) + tuple(values[axis] for axis in order)
        for values in (target.stride(), source.stride(), target.shape)
    )
    outer, threads = math.prod(shape[:-2]), get_thread_count(target.numel())
    sizes = outer, shape[-1], shape[-2]
    split_axis = (
        0 if outer % threads == 0 or outer > 4 * threads else sizes.index(max(sizes[1:]), 1)
    )
    parts = [
        split_range(size, threads if axis == split_axis else 1, TRANSPOSE_SIZE if axis else 1)
        for axis, size in enumerate(sizes)
    ]
    tasks = [sum(task, ()) for task in itertools.product(*parts)]
    operands = to_flat_array(target), target_strides, to_flat_array(source), source_strides
    run_tasks(_copy_block, tasks, *operands, shape, create_lanes(TRANSPOSE_SIZE))
    return target
