"""SIMD intrinsics for Numba: loads, stores, lane sums, transposition, `+` and `*`.

LLVM does not vectorize a loop that scatters into rows that may overlap, so the kernels use explicit
vectors. A vector's width is the length of the tuple `lanes`, which is part of the tuple's type. So
Numba compiles one kernel source for each width, and LLVM maps each width to the host CPU.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

CACHE_LINE_LANES = 16  # float32 values in a cache line
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
TRANSPOSE_SIZE = 16 if HAS_AVX512 else 8  # The largest square that fits the registers.

type Vector = Any  # Exists only inside compiled code.
type _Intrinsic = tuple[Signature, Callable]


def create_lanes(width: int) -> tuple[int, ...]:
    return (0,) * width


def choose_lanes(depth: int, widths: Sequence[int] = (CACHE_LINE_LANES, 4, 1)) -> tuple[int, ...]:
    """Return a `lanes` tuple whose length is the first value in `widths` that divides `depth`."""
    return create_lanes(next(width for width in widths if depth % width == 0))


class _VectorType(types.Type):
    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(name=f"vector({dtype}, {count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: _VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        stored = ir.VectorType(element, vector.count)
        if vector.count & (vector.count - 1):  # LLVM would scalarize such a vector.
            stored = ir.ArrayType(
                ir.VectorType(element, CACHE_LINE_LANES), vector.count // CACHE_LINE_LANES
            )
        super().__init__(manager, vector, stored)


def _emit_arithmetic(
    builder: ir.IRBuilder, instruction: str, left: ir.Value, right: ir.Value
) -> ir.Value:
    if isinstance(left.type, ir.VectorType):
        return getattr(builder, instruction)(left, right, flags=["contract"])
    pieces = zip(cgutils.unpack_tuple(builder, left), cgutils.unpack_tuple(builder, right))
    return cgutils.pack_array(builder, [_emit_arithmetic(builder, instruction, *p) for p in pieces])


def _emit_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
    vector: _VectorType,
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    pointer = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(data, [args[1]]), pointer)


def _emit_broadcast(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    value_type: types.Type,
    vector: _VectorType,
) -> ir.Value:
    if isinstance(value_type, _VectorType):
        return value
    if vector.count & (vector.count - 1):
        piece = _emit_broadcast(
            context, builder, value, value_type, _VectorType(vector.dtype, CACHE_LINE_LANES)
        )
        return cgutils.pack_array(builder, [piece] * (vector.count // CACHE_LINE_LANES))
    undefined = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(undefined, scalar, cgutils.int32_t(0))
    zeros = ir.VectorType(cgutils.int32_t, vector.count)(None)
    return builder.shuffle_vector(first, undefined, zeros)


@intrinsic
def load_vector(_: object, array: types.Type, index: types.Type, lanes: types.Type) -> _Intrinsic:
    vector = _VectorType(array.dtype, len(lanes))

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(_emit_address(context, builder, signature, args, vector), align=1)

    return vector(array, types.intp, lanes), generate_code


@intrinsic
def store_vector(_: object, array: types.Type, index: types.Type, vector: types.Type) -> _Intrinsic:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        builder.store(args[2], _emit_address(context, builder, signature, args, vector), align=1)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def accumulate_vector(
    _: object, array: types.Type, index: types.Type, vector: types.Type
) -> _Intrinsic:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        address = _emit_address(context, builder, signature, args, vector)
        added = _emit_arithmetic(builder, "fadd", builder.load(address, align=1), args[2])
        builder.store(added, address, align=1)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def broadcast_scalar(
    _: object, scalar: types.Type, array: types.Type, lanes: types.Type
) -> _Intrinsic:
    """Return a vector with `scalar` in every lane, cast to the dtype of `array`."""
    vector = _VectorType(array.dtype, len(lanes))

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return _emit_broadcast(context, builder, args[0], scalar, vector)

    return vector(scalar, array, lanes), generate_code


@intrinsic
def sum_lanes(_: object, vector: types.Type) -> _Intrinsic:
    """Return the sum of the lanes of `vector`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.extract_element(
            _emit_lane_reduction(builder, args[0], 1), cgutils.int32_t(0)
        )

    return vector.dtype(vector), generate_code


def _emit_lane_reduction(builder: ir.IRBuilder, value: ir.Value, max_lanes: int) -> ir.Value:
    """Emit code that adds the two halves of `value` until at most `max_lanes` lanes remain."""
    while (half := value.type.count // 2) >= max_lanes:
        low, high = (_emit_shuffle(builder, value, value, [*range(i, i + half)]) for i in (0, half))
        value = builder.fadd(low, high)
    return value


def _emit_shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: list[int]
) -> ir.Value:
    return builder.shuffle_vector(
        first, second, ir.VectorType(cgutils.int32_t, len(indices))(indices)
    )


@intrinsic
def deinterleave_lanes(_: object, vector: types.Type) -> _Intrinsic:
    """Return the even lanes and the odd lanes of `vector`, as two vectors."""
    result = types.UniTuple(_VectorType(vector.dtype, vector.count // 2), 2)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        lanes = ([*range(first, vector.count, 2)] for first in range(2))
        halves = [_emit_shuffle(builder, args[0], args[0], indices) for indices in lanes]
        return context.make_tuple(builder, result, halves)

    return result(vector), generate_code


@intrinsic
def interleave_lanes(_: object, even: types.Type, odd: types.Type) -> _Intrinsic:
    """Return a vector whose lanes alternate between `even` and `odd`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        indices = [lane // 2 + lane % 2 * even.count for lane in range(2 * even.count)]
        return _emit_shuffle(builder, args[0], args[1], indices)

    return _VectorType(even.dtype, 2 * even.count)(even, odd), generate_code


@intrinsic
def sum_lanes_of_four(
    _: object, a: types.Type, b: types.Type, c: types.Type, d: types.Type
) -> _Intrinsic:
    """Return the lane sums of `a`, `b`, `c` and `d` as one vector.

    This costs a third of four `sum_lanes` calls.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def add_interleaved(first: ir.Value, second: ir.Value, pattern: list[int]) -> ir.Value:
            """Add lanes `pattern` and `pattern + 2` in each group of four lanes.

            Indices 0 to 3 select from `first`, and indices 4 to 7 select from `second`.
            """
            count = first.type.count
            low = [start + i % 4 + i // 4 * count for start in range(0, count, 4) for i in pattern]
            halves = (_emit_shuffle(builder, first, second, [i + d for i in low]) for d in (0, 2))
            return builder.fadd(*halves)

        # Shuffles across 128-bit boundaries are slow, so the final reduction uses only one such
        # shuffle.
        v = [_emit_lane_reduction(builder, vector, 8) for vector in args]
        if a.count == 1:
            pairs = (_emit_shuffle(builder, v[i], v[i + 1], [0, 1]) for i in (0, 2))
            return _emit_shuffle(builder, next(pairs), next(pairs), [0, 1, 2, 3])
        pairs = (add_interleaved(v[i], v[i + 1], [0, 4, 1, 5]) for i in (0, 2))
        return _emit_lane_reduction(
            builder, add_interleaved(next(pairs), next(pairs), [0, 1, 4, 5]), 4
        )

    return _VectorType(a.dtype, 4)(a, b, c, d), generate_code


@intrinsic
def transpose_square(
    _: object,
    target: types.Type,
    target_start: types.Type,
    step: types.Type,
    source: types.Type,
    start: types.Type,
    stride: types.Type,
    lanes: types.Type,
) -> _Intrinsic:
    """Write the transpose of a square matrix in `source` to `target`.

    The matrix has `len(lanes)` rows. The row stride is `stride` in `source` and `step` in `target`.
    """
    vector, size = _VectorType(source.dtype, len(lanes)), len(lanes)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        def emit_rows(first: int) -> list[ir.Value]:
            data = context.make_array(signature.args[first])(context, builder, args[first]).data
            steps = (builder.mul(args[first + 2], cgutils.intp_t(row)) for row in range(size))
            addresses = (builder.gep(data, [builder.add(args[first + 1], by)]) for by in steps)
            return [
                builder.bitcast(p, context.get_value_type(vector).as_pointer()) for p in addresses
            ]

        square = [builder.load(row, align=1) for row in emit_rows(3)]
        for _ in range(size.bit_length() - 1):  # Interleave the upper and the lower rows.
            square = [
                _emit_shuffle(
                    builder, upper, lower, [first + i // 2 + i % 2 * size for i in range(size)]
                )
                for upper, lower in zip(square[: size // 2], square[size // 2 :])
                for first in (0, size // 2)
            ]
        for value, row in zip(square, emit_rows(0)):
            builder.store(value, row, align=1)

    index = types.intp
    return types.void(target, index, index, source, index, index, lanes), generate_code


def _overload_operator(python_operator: Callable, instruction: str) -> None:
    @intrinsic
    def apply_operator(_: object, left: types.Type, right: types.Type) -> _Intrinsic:
        def generate_code(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            first = _emit_broadcast(context, builder, args[0], left, right)
            return _emit_arithmetic(builder, instruction, first, args[1])

        return right(left, right), generate_code

    @overload(python_operator)
    # Numba requires the same signature as the lambda's.
    def select_overload(left, right):  # type: ignore[no-untyped-def]
        return (
            (lambda left, right: apply_operator(left, right))
            if isinstance(right, _VectorType)
            else None
        )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.mul, "fmul")
