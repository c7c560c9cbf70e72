"""Operations on 64-bit words, for compiled code. A word is an int64, whatever its bits mean."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch.compiled.loops import IN_COMPILER, inline, intrinsic
from prefetch.compiled.vectors import call, emitting, full, load, store, view

if IN_COMPILER:
    from llvmlite import ir
    from numba import types

as_word: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # Numba's `int` keeps a type.


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """One value of a vector."""

    def emit(context: Any, builder: Any, values: Any, position: Any) -> Any:
        return builder.extract_element(values, position)

    return emitting(vector.dtype, (vector, types.int64), emit)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector of integers, in their own type."""

    def emit(context: Any, builder: Any, values: Any) -> Any:
        kind = values.type
        name = f"llvm.vector.reduce.add.v{kind.count}{kind.element.intrinsic_name}"
        return call(builder, name, kind.element, values)

    return emitting(vector.dtype, (vector,), emit)


@intrinsic
def _swap_bytes(typing: Any, word: Any) -> Any:
    return emitting(types.int64, (types.int64,), lambda _, builder, value: builder.bswap(value))


def _zero_counter(name: str) -> Any:
    @intrinsic
    def count(typing: Any, word: Any) -> Any:
        def emit(context: Any, builder: Any, value: Any) -> Any:
            return getattr(builder, name)(value, ir.IntType(1)(0))

        return emitting(types.int64, (types.int64,), emit)

    return count


leading_zeros, trailing_zeros = _zero_counter("ctlz"), _zero_counter("cttz")


@inline
def top_bits(word: int, count: int) -> Any:
    """A word's highest 1 to 64 bits, as a number."""
    return as_word(np.uint64(word) >> np.uint64(-count & 63))


@inline
def read_big_endian(data: np.ndarray, position: int) -> Any:
    return _swap_bytes(lane(view(load(data, position, 8), np.int64), 0))


@inline
def read_little_endian(data: np.ndarray, position: int) -> Any:
    return lane(view(load(data, position, 8), np.int64), 0)


@inline
def write_little_endian(data: np.ndarray, position: int, word: int) -> None:
    store(data, position, view(full(1, word, np.int64), np.uint8))
