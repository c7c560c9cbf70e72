"""Explicit SIMD for compiled code, in LLVM's vectors, which compile for any processor.

    values = cast(load(row, x, 32), np.int32)
    store(result, (channel, y, x), cast(minimum(values * gain >> 8, 255), np.uint8))

A vector has the operators + - * / << >> & | ^ and the comparisons. The other operand is a vector
of the same type, or a number, which is cast to the vector's type. Nothing widens by itself, and
floats are never fused or reordered. A count of lanes must be a constant, such as a global.
"""

import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from prefetch.compiled.loops import IN_COMPILER, intrinsic

# The processor's features by LLVM's names, such as "avx2". Only the compiler knows them.
FEATURES = {
    feature[1:]
    for feature in os.environ.get("NUMBA_CPU_FEATURES", "").split(",")
    if IN_COMPILER and feature.startswith("+")
}
# With this, the processor looks up 64 bytes at once, in a table that stays in its registers.
FAST_TABLES = "avx512vbmi" in FEATURES

if IN_COMPILER:
    from llvmlite import ir
    from numba import extending, types
    from numba.core import cgutils

    class Vector(types.Type):
        def __init__(self, dtype: Any, lanes: int) -> None:
            self.dtype, self.lanes = dtype, lanes
            super().__init__(f"{dtype}x{lanes}")

    @extending.register_model(Vector)
    class _Model(extending.models.PrimitiveModel):
        def __init__(self, manager: Any, kind: Vector) -> None:
            element = manager.lookup(kind.dtype).get_value_type()
            super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def emitting(result: Any, arguments: Iterable[Any], emit: Callable[..., Any]) -> Any:
    """What an `intrinsic` returns, given `emit(context, builder, *values)`, which builds its IR."""
    return result(*arguments), lambda context, builder, _, values: emit(context, builder, *values)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call to one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pick(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Emit a shuffle: these lanes of two vectors that are laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def join(builder: Any, vectors: list[Any]) -> Any:
    """Emit the concatenation of 1, 2, 4 or 8 vectors."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Any) -> Any:
    if isinstance(kind, Vector):
        return value
    value = context.cast(builder, value, kind, vector.dtype)
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
    return pick(builder, single, single, [0] * vector.lanes)


def _common(*kinds: Any) -> Any:
    """The one type of vector among these operands, if there is exactly one."""
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _family(vector: Any) -> int:
    """0 for floats, 1 for signed integers, and 2 for the rest."""
    return (
        0 if vector.dtype in types.real_domain else 1 if vector.dtype in types.signed_domain else 2
    )


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _address(context: Any, builder: Any, kinds: Any, array: Any, index: Any, vector: Any) -> Any:
    """A pointer to a vector in an array. With bounds checks, it must lie in the array's memory."""
    view, index_kinds = context.make_array(kinds[0])(context, builder, array), kinds[1]
    if isinstance(kinds[1], types.BaseTuple):
        indices = zip(cgutils.unpack_tuple(builder, index), index_kinds, strict=True)
        where = [context.cast(builder, value, kind, types.intp) for value, kind in indices]
        pointer = cgutils.get_item_pointer(context, builder, kinds[0], view, where)
    else:
        pointer = builder.gep(view.data, [context.cast(builder, index, kinds[1], types.intp)])
    if context.enable_boundscheck:
        size = view.itemsize.type
        offset = builder.sub(builder.ptrtoint(pointer, size), builder.ptrtoint(view.data, size))
        offset = builder.sdiv(offset, view.itemsize)
        room = size(2 - vector.lanes)  # the number of places where the vector may start
        shape, strides = (
            cgutils.unpack_tuple(builder, part) for part in (view.shape, view.strides)
        )
        for length, stride in zip(shape, strides, strict=True):
            reach = builder.mul(builder.sub(length, size(1)), builder.sdiv(stride, view.itemsize))
            backward = builder.select(builder.icmp_signed("<", reach, size(0)), reach, size(0))
            offset = builder.sub(offset, backward)
            room = builder.add(room, builder.sub(reach, builder.add(backward, backward)))
        cgutils.do_boundscheck(context, builder, offset, room)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` values that are neighbours in memory.

    `index` is a tuple, or a count of elements from the array's first one, which may be negative.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        pointer = _address(context, builder, (array, index), values[0], values[1], vector)
        return builder.load(pointer, align=1)

    return emitting(vector, (array, index, lanes), emit)


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """The opposite of `load`."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        pointer = _address(context, builder, (array, index), values[0], values[1], vector)
        builder.store(values[2], pointer, align=1)

    if vector.dtype == array.dtype:
        return emitting(types.void, (array, index, vector), emit)


@intrinsic
def load_columns(typing: Any, array: Any, start: Any, rows: Any, lanes: Any) -> Any:
    """Load four 32-bit words for each lane, as four int32 vectors: the first words, and so on.

    `rows` says where each lane's words are, in elements from `start`. It is a vector of offsets,
    or the distance from one lane's to the next's. This is quicker than a processor's gather.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    count, row = lanes.literal_value, Vector(array.dtype, 128 // array.dtype.bitwidth)
    result = types.UniTuple(Vector(types.int32, count), 4)

    def emit(context: Any, builder: Any, source: Any, first: Any, offsets: Any, _: Any) -> Any:
        def words(lane: int) -> Any:
            if isinstance(rows, Vector):
                offset = builder.zext(
                    builder.extract_element(offsets, first.type(lane)), first.type
                )
            else:
                offset = builder.mul(offsets, first.type(lane))
            index = builder.add(first, offset)
            pointer = _address(context, builder, (array, types.intp), source, index, row)
            return builder.bitcast(builder.load(pointer, align=1), ir.VectorType(ir.IntType(32), 4))

        def mix(a: Any, b: Any, *order: int) -> Any:
            picks = (at + i % 4 + i // 4 * count for at in range(0, count, 4) for i in order)
            return pick(builder, a, b, picks)

        # What remains is a 4 x 4 transposition within each 16 bytes, which is cheap everywhere.
        a, b, c, d = (join(builder, [*map(words, range(i, count, 4))]) for i in range(4))
        columns = []
        for order in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = mix(a, b, *order), mix(c, d, *order)
            columns += [mix(upper, lower, 0, 1, 4, 5), mix(upper, lower, 2, 3, 6, 7)]
        return context.make_tuple(builder, result, columns)

    spacing = rows if isinstance(rows, Vector) else types.intp
    return emitting(result, (array, types.intp, spacing, lanes), emit)


@intrinsic
def carve(typing: Any, memory: Any, used: Any, shape: Any, dtype: Any) -> Any:
    """An array that starts at byte `used` of `memory`, and the aligned offset that follows it.

    The caller checks that the last offset is within `memory`, before it touches any of the arrays.
    """
    kind = types.Array(dtype.instance_type, len(shape), "C")
    result = types.Tuple([kind, types.intp])

    def emit(context: Any, builder: Any, source: Any, used: Any, shape: Any, _: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, shape)
        strides = [used.type(kind.dtype.bitwidth // 8)]
        for length in reversed(lengths):
            strides.insert(0, builder.mul(strides[0], length))
        array = context.make_array(kind)(context, builder)
        start = builder.gep(context.make_array(memory)(context, builder, source).data, [used])
        layout = {"shape": lengths, "strides": strides[1:], "itemsize": strides[-1]}
        context.populate_array(
            array, data=builder.bitcast(start, array.data.type), meminfo=None, **layout
        )
        end = builder.add(builder.add(used, strides[0]), used.type(63))
        return context.make_tuple(
            builder, result, [array._getvalue(), builder.and_(end, end.type(-64))]
        )

    return emitting(
        result, (memory, types.intp, types.UniTuple(types.intp, len(shape)), dtype), emit
    )


@intrinsic
def full(typing: Any, lanes: Any, value: Any, dtype: Any) -> Any:
    """A vector with `value` in every lane."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(dtype.instance_type, lanes.literal_value)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return _as_vector(context, builder, values[1], value, vector)

    return emitting(vector, (lanes, value, dtype), emit)


@intrinsic
def arange(typing: Any, lanes: Any) -> Any:
    """0, 1, 2 and so on, as int32."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(types.int32, lanes.literal_value)
    constant = ir.VectorType(ir.IntType(32), vector.lanes)(list(range(vector.lanes)))
    return emitting(vector, (lanes,), lambda *_: constant)


@intrinsic
def cast(typing: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane as C does: a float loses its fraction and must fit, an integer wraps."""
    result = Vector(dtype.instance_type, vector.lanes)
    source, target = _family(vector), _family(result)
    if source and target:
        widen, narrow = "sext" if source == 1 else "zext", "trunc"
    elif source or target:
        widen = narrow = ("", "sitofp", "uitofp")[source] or ("", "fptosi", "fptoui")[target]
    else:
        widen, narrow = "fpext", "fptrunc"
    name = widen if getattr(vector.dtype, "bitwidth", 1) < result.dtype.bitwidth else narrow

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return getattr(builder, name)(value, context.get_value_type(result))

    return emitting(result, (vector, dtype), emit)


@intrinsic
def view(typing: Any, vector: Any, dtype: Any) -> Any:
    """The same bits, as lanes of another type."""
    element = dtype.instance_type
    result = Vector(element, vector.lanes * vector.dtype.bitwidth // element.bitwidth)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(result))

    return emitting(result, (vector, dtype), emit)


def shuffle(lanes: Iterable[int]) -> Any:
    """Make a function `f(a, b)` that picks these lanes of two vectors that are laid end to end."""
    lanes = list(lanes)

    @intrinsic
    def shuffled(typing: Any, first: Any, second: Any) -> Any:
        result = Vector(first.dtype, len(lanes))
        return emitting(
            result, (first, second), lambda _, builder, a, b: pick(builder, a, b, lanes)
        )

    return shuffled


@intrinsic
def permute(typing: Any, low: Any, high: Any, indices: Any) -> Any:
    """Look the indices' low 7 bits up in two vectors of 64 bytes. It needs `FAST_TABLES`."""

    def emit(context: Any, builder: Any, low: Any, high: Any, indices: Any) -> Any:
        if not FAST_TABLES:
            return low  # Numba compiles the call even where it is never reached.
        return call(builder, "llvm.x86.avx512.vpermi2var.qi.512", low.type, low, indices, high)

    return emitting(low, (low, high, indices), emit)


@intrinsic
def where(typing: Any, condition: Any, yes: Any, no: Any) -> Any:
    """Choose by a comparison's result. One of the choices may be a number."""
    vector = _common(yes, no)

    def emit(context: Any, builder: Any, mask: Any, first: Any, second: Any) -> Any:
        first = _as_vector(context, builder, first, yes, vector)
        return builder.select(mask, first, _as_vector(context, builder, second, no, vector))

    return vector and emitting(vector, (condition, yes, no), emit)


@intrinsic
def bits(typing: Any, condition: Any) -> Any:
    """A comparison's result as an integer, with lane 0 in the lowest bit. Up to 64 lanes."""

    def emit(context: Any, builder: Any, mask: Any) -> Any:
        return builder.zext(builder.bitcast(mask, ir.IntType(condition.lanes)), ir.IntType(64))

    return emitting(types.int64, (condition,), emit)


def _unary(name: str) -> Any:
    @intrinsic
    def unary(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, value: Any) -> Any:
            return call(builder, f"llvm.{name}.{_suffix(value.type)}", value.type, value)

        return emitting(vector, (vector,), emit)

    return unary


def _binary(*names: str, comparison: str = "") -> Any:
    """An operation, by its names in LLVM for floats, signed integers and unsigned integers."""

    @intrinsic
    def binary(typing: Any, left: Any, right: Any) -> Any:
        if (vector := _common(left, right)) is None:
            return None
        name = names[_family(vector)]

        def emit(context: Any, builder: Any, first: Any, second: Any) -> Any:
            first = _as_vector(context, builder, first, left, vector)
            second = _as_vector(context, builder, second, right, vector)
            if comparison:
                return getattr(builder, name)(comparison, first, second)
            if name in ("<", ">"):  # This form is one instruction, as it need not handle NaN.
                return builder.select(builder.fcmp_ordered(name, first, second), first, second)
            if name.startswith("llvm."):
                return call(builder, f"{name}.{_suffix(first.type)}", first.type, first, second)
            return getattr(builder, name)(first, second)

        result = Vector(types.boolean, vector.lanes) if comparison else vector
        return emitting(result, (left, right), emit)

    return binary


# These five are for floats. `sin` and `cos` call the C library for each lane.
floor, rint, fabs, sin, cos = map(_unary, ("floor", "rint", "fabs", "sin", "cos"))
minimum = _binary("<", "llvm.smin", "llvm.umin")
maximum = _binary(">", "llvm.smax", "llvm.umax")


def _define(name: str, operation: Any) -> None:
    """Give vectors the operator that has this name in Python's `operator` module."""

    def typer(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            typed = operation.__wrapped__(context, left, right)
            return typed and typed[0]

        return result

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, emit = operation.__wrapped__(None, *signature.args)
        return emit(context, builder, signature, values)

    for prefix in ("", "i"):
        if function := getattr(operator, f"__{prefix}{name}__", None):
            extending.type_callable(function)(typer)
            for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
                extending.lower_builtin(function, *operands)(lower)


if IN_COMPILER:
    _define("add", _binary("fadd", "add", "add"))
    _define("sub", _binary("fsub", "sub", "sub"))
    _define("mul", _binary("fmul", "mul", "mul"))
    _define("truediv", _binary("fdiv"))
    _define("lshift", _binary("", "shl", "shl"))
    _define("rshift", _binary("", "ashr", "lshr"))
    _define("and", _binary("", "and_", "and_"))
    _define("or", _binary("", "or_", "or_"))
    _define("xor", _binary("", "xor", "xor"))
    for _name, _sign in {
        "lt": "<",
        "le": "<=",
        "gt": ">",
        "ge": ">=",
        "eq": "==",
        "ne": "!=",
    }.items():
        _define(_name, _binary("fcmp_ordered", "icmp_signed", "icmp_unsigned", comparison=_sign))
