"""Computes the weights of Pillow's resize along one axis, and sums pixels with them.

Pixels come in quads: four neighbours along that axis, in one 32-bit lane. The other axis runs
across the lanes, so a vector has one set of weights. A weight has 22 fractional bits, and is stored
in whichever pieces the processor multiplies fastest. Torch rounds the same weights to fewer bits.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from prefetch.compiled.loops import helper, inline, intrinsic
from prefetch.compiled.vectors import (
    FEATURES,
    arange,
    bits,
    call,
    carve,
    cast,
    cos,
    emitting,
    fabs,
    full,
    join,
    load,
    maximum,
    minimum,
    pick,
    rint,
    sin,
    store,
    view,
    where,
)

NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING, MKS2013, MKS2021 = range(8)
TORCH_BILINEAR, TORCH_BICUBIC = 8, 9
_SUPPORT = (0.0, 3.0, 1.0, 2.0, 0.5, 1.0, 2.5, 4.5)
_PRECISION = 22
_TORCH_LIMIT = 1 << 15  # Its weights are int16, with as many fractional bits as the largest allows.
_HALF = 1 << (_PRECISION - 1)

LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4  # quads in a register
BLOCK = 4 * LANES  # pixels that one call of `convolve` puts out
_BLOCK_BYTES = 4 * BLOCK
_VNNI = {"avx512bw", "avx512vnni"} <= FEATURES
_PIECES = 3 if LANES > 4 else 4  # 32-bit words that hold a quad's weights
_BATCH = 8  # outputs whose weights are computed at once
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(15)))
_HAMMING_TERMS = float(np.float32(0.54)), float(np.float32(0.46))


class Axis(NamedTuple):
    """One direction of a resize, and the memory for its weights."""

    filter: int
    precision: int  # the fractional bits that a weight is rounded to
    is_torch: bool
    offset: float  # where the box starts in the input
    scale: float
    support: float
    first: int  # the first output that is kept
    outputs: int
    start: int  # the input that these outputs need
    stop: int
    spans: Any  # for each output, its first quad counted from `start`, and its number of quads
    weights: Any  # by batch, quad, piece and output in the batch
    exact: Any  # one batch's weights by tap, before and after rounding
    rounded: Any


@helper
def lay_out(
    filter: int, length: int, low: Any, high: Any, size: int, window: Any, memory: Any, used: Any
) -> tuple[Axis, int]:
    """Plan to resize `low:high` of `length` pixels to `size`. `memory` is not touched yet."""
    first, outputs = window[0], window[1] - window[0]
    offset, scale = np.float64(low), np.float64(high - low) / size
    is_torch = filter >= TORCH_BILINEAR
    if is_torch:
        filter += BILINEAR - TORCH_BILINEAR
    support = _SUPPORT[filter] * max(scale, 1.0)
    precision = _torch_precision(filter, length, size, scale, support) if is_torch else _PRECISION
    start = max(int(offset + (first + 0.5) * scale - support + 0.5), 0)
    stop = min(int(offset + (first + outputs - 0.5) * scale + support + 0.5), length)
    quads, batches = int(2 * support + 8) // 4, -(-outputs // _BATCH)
    spans, used = carve(memory, used, (2, batches * _BATCH), np.int32)
    weights, used = carve(memory, used, (batches, quads, _PIECES, _BATCH), np.int32)
    exact, used = carve(memory, used, (4 * quads, _BATCH), np.float64)
    rounded, used = carve(memory, used, (4 * quads + 3, _BATCH), np.int32)
    numbers = (filter, precision, is_torch, offset, scale, support, first, outputs, start, stop)
    return Axis(*numbers, spans, weights, exact, rounded), used


@helper
def _torch_precision(filter: int, length: int, size: int, scale: float, support: float) -> int:
    """It depends on the weights of all outputs, also those that are not kept."""
    largest, inverse = full(_BATCH, 0.0, np.float64), 1.0 / max(scale, 1.0)
    for first in range(0, size, _BATCH):
        centre = (cast(minimum(arange(_BATCH) + first, size - 1), np.float64) + 0.5) * scale
        start = maximum(cast(centre - support + 0.5, np.int32), 0)
        stop = minimum(cast(centre + support + 0.5, np.int32), length)
        total = peak = full(_BATCH, 0.0, np.float64)
        for tap in range(int(2 * support) + 2):
            distance = (cast(start + tap, np.float64) - centre + 0.5) * inverse
            weight = where(start + tap < stop, _polynomial(filter, fabs(distance)), 0.0)
            total, peak = total + weight, maximum(peak, weight)
        largest = maximum(largest, peak / total)
    precision = 0
    while precision < _PRECISION and not bits(largest * (2 << precision) + 0.5 >= _TORCH_LIMIT):
        precision += 1
    return precision


@helper
def compute_weights(axis: Axis) -> bool:
    """False if one of torch's lies so near a half that its compiler decides how it is rounded."""
    rounded = axis.rounded
    for tap in range(len(rounded)):
        store(rounded, (tap, 0), full(_BATCH, 0, np.int32))
    for batch in range(len(axis.weights)):
        output = minimum(arange(_BATCH) + batch * _BATCH, axis.outputs - 1) + axis.first
        centre = (cast(output, np.float64) + 0.5) * axis.scale + axis.offset
        start = maximum(cast(centre - axis.support + 0.5, np.int32), axis.start)
        stop = minimum(cast(centre + axis.support + 0.5, np.int32), axis.stop)
        use_library = False
        while _round_weights(axis, centre, start, stop, use_library):
            if axis.is_torch:
                return False
            use_library = True
        shift = (start - axis.start) & 3
        store(axis.spans, (0, batch * _BATCH), (start - axis.start) >> 2)
        store(axis.spans, (1, batch * _BATCH), (shift + stop - start + 3) >> 2)
        for quad in range(axis.weights.shape[1]):
            _split(
                axis.weights[batch, quad],
                _shifted(rounded, 4 * quad, shift),
                _shifted(rounded, 4 * quad + 1, shift),
                _shifted(rounded, 4 * quad + 2, shift),
                _shifted(rounded, 4 * quad + 3, shift),
            )
    return True


@inline
def _round_weights(axis: Axis, centre: Any, start: Any, stop: Any, use_library: bool) -> bool:
    """Fill `axis.rounded` from its row 3 on. Return whether its rounding is in doubt.

    A series is many times faster than the C library's sine. It changes a scaled weight by less than
    1e-7, which matters only if the weight lies that close to a half.
    """
    taps = min(int(2 * axis.support) + 2, len(axis.exact))
    inverse = 1.0 / max(axis.scale, 1.0)
    total = full(_BATCH, 0.0, np.float64)
    for tap in range(taps):
        distance = (cast(start + tap, np.float64) - centre + 0.5) * inverse
        weight = where(start + tap < stop, _filter(axis.filter, distance, use_library), 0.0)
        store(axis.exact, (tap, 0), weight)
        total += weight
    total = where(total == 0.0, 1.0, total)
    doubts, dropped = 0, _PRECISION - axis.precision
    for tap in range(taps):
        weight = load(axis.exact, (tap, 0), _BATCH) / total * (1 << axis.precision)
        weight = where(weight < 0.0, weight - 0.5, weight + 0.5)
        doubts |= bits(fabs(weight - rint(weight)) < 1e-5 / (1 << dropped))
        store(axis.rounded, (tap + 3, 0), cast(weight, np.int32) << dropped)
    return doubts != 0 and not use_library and (axis.is_torch or axis.filter in (LANCZOS, HAMMING))


@inline
def _shifted(rounded: Any, place: int, shift: Any) -> Any:
    """The weights of a place in the quads, for outputs whose first tap is at place `shift`."""
    weight = load(rounded, (place + 3, 0), _BATCH)
    for taps in range(1, 4):
        weight = where(shift == taps, load(rounded, (place + 3 - taps, 0), _BATCH), weight)
    return weight


@inline
def _filter(filter: int, distance: Any, use_library: bool) -> Any:
    """Pillow's filters. The order of the operations decides the last bit."""
    x = fabs(distance)
    if filter in (BILINEAR, BICUBIC):
        return _polynomial(filter, x)
    if filter == BOX:
        return where((distance > -0.5) & (distance <= 0.5), full(_BATCH, 1.0, np.float64), 0.0)
    angle = x * math.pi
    if filter == LANCZOS:
        if use_library:
            third = x / 3.0 * math.pi
            weight = sin(angle) / angle * (sin(third) / third)
        else:
            sine = _sine(angle * (1 / 3))
            weight = (9.0 - 12.0 * sine * sine) * sine * sine / (angle * angle)
        return where(x == 0.0, 1.0, where((distance >= -3.0) & (distance < 3.0), weight, 0.0))
    if filter == HAMMING:
        sine = sin(angle) if use_library else _sine(angle)
        cosine = cos(angle) if use_library else _sine(math.pi / 2 - angle)
        weight = sine / angle * (_HAMMING_TERMS[0] + _HAMMING_TERMS[1] * cosine)
        return where(x == 0.0, 1.0, where(x < 1.0, weight, 0.0))
    if filter == MKS2013:
        weight = where(x < 2.5, -1 / 8 * ((x - 2.5) * (x - 2.5)), 0.0)
        weight = where(x < 1.5, (1.0 - x) * (7 / 4 - x), weight)
        return where(x < 0.5, 17 / 16 - 7 / 4 * (x * x), weight)
    weight = where(x < 4.5, -1 / 288 * ((x - 4.5) * (x - 4.5)), 0.0)
    weight = where(x < 3.5, 1 / 36 * (x - 3.0) * (x - 15 / 4), weight)
    weight = where(x < 2.5, 1 / 6 * (x - 2.0) * (65 / 24 - x), weight)
    weight = where(x < 1.5, 35 / 36 * (x - 1.0) * (x - 239 / 140), weight)
    return where(x < 0.5, 577 / 576 - 239 / 144 * (x * x), weight)


@inline
def _polynomial(filter: int, x: Any) -> Any:
    if filter == BILINEAR:
        return maximum(1.0 - x, 0.0)
    outer = where(x < 2.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5, 0.0)
    return where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, outer)


@inline
def _sine(angle: Any) -> Any:
    """For angles between -pi and pi."""
    square, total = angle * angle, full(_BATCH, 0.0, np.float64)
    for term in _SINE_SERIES:
        total = total * square + term
    return total * angle


def _registers(builder: Any, block: Any) -> list[Any]:
    return [pick(builder, block, block, range(at, at + LANES)) for at in range(0, BLOCK, LANES)]


def _x86(name: str, lane_bits: int) -> Any:
    """An instruction that takes a tuple of long vectors, and runs on them register by register.

    `lane_bits` is the width of its operands' lanes in LLVM's declaration. The result is in int32.
    """

    @intrinsic
    def instruction(typing: Any, operands: Any) -> Any:
        from llvmlite import ir

        words = ir.VectorType(ir.IntType(32), LANES)
        operand = ir.VectorType(ir.IntType(lane_bits), 32 * LANES // lane_bits)
        result = ir.VectorType(ir.IntType(16), 2 * LANES) if lane_bits == 8 else words

        def emit(context: Any, builder: Any, values: Any) -> Any:
            vectors = [builder.extract_value(values, i) for i in range(len(operands))]
            results = []
            for registers in zip(*(_registers(builder, each) for each in vectors), strict=True):
                parts = [builder.bitcast(register, operand) for register in registers]
                value = call(builder, f"llvm.x86.{name}", result, *parts)
                results.append(builder.bitcast(value, words))
            return join(builder, results)

        return emitting(operands[0], (operands,), emit)

    return instruction


# Each multiplies neighbouring narrow lanes, and adds the products into one wider lane.
_add_byte_quads = _x86("avx512.vpdpbusd.512", 32)
_sum_byte_pairs = _x86("avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw", 8)
_sum_short_pairs = _x86("avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd", 16)


@inline
def _bytes(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a & 255 | (b & 255) << 8 | (c & 255) << 16 | d << 24


@inline
def _quads(rows: Any, row: int, x: int) -> Any:
    return view(load(rows, (row, 4 * x), _BLOCK_BYTES), np.int32)


if _VNNI:

    @inline
    def _split(pieces: Any, a: Any, b: Any, c: Any, d: Any) -> None:
        """A weight is three signed bytes. That is enough, since no filter's weight reaches 1.9."""
        for piece in range(3):
            store(pieces, (piece, 0), _bytes(a, b, c, d))
            a, b, c, d = (a + 128) >> 8, (b + 128) >> 8, (c + 128) >> 8, (d + 128) >> 8

    @inline
    def _add_piece(total: Any, quads: Any, piece: int) -> Any:
        return _add_byte_quads((total, quads, full(BLOCK, piece, np.int32)))

    @inline
    def _sum_few(rows: Any, row: int, x: int, count: int, weights: Any) -> Any:
        """With a constant `count`, the quads stay in registers and one sum serves all pieces."""
        total = full(BLOCK, 0, np.int32)
        for piece in (2, 1, 0):
            total = full(BLOCK, _HALF >> 16, np.int32) if piece == 2 else total << 8
            for quad in range(count):
                total = _add_piece(total, _quads(rows, row + quad, x), weights[quad, piece])
        return total

    @inline
    def _sum(rows: Any, row: int, x: int, count: int, weights: Any) -> Any:
        if count == 1:
            return _sum_few(rows, row, x, 1, weights)
        if count == 2:
            return _sum_few(rows, row, x, 2, weights)
        low = full(BLOCK, _HALF, np.int32)
        middle = high = full(BLOCK, 0, np.int32)
        for quad in range(count):
            quads = _quads(rows, row + quad, x)
            low = _add_piece(low, quads, weights[quad, 0])
            middle = _add_piece(middle, quads, weights[quad, 1])
            high = _add_piece(high, quads, weights[quad, 2])
        return low + (middle << 8) + (high << 16)

elif LANES > 4:

    @inline
    def _split(pieces: Any, a: Any, b: Any, c: Any, d: Any) -> None:
        """A weight is a signed 16-bit number, and above it a signed byte."""
        store(pieces, (0, 0), a & 0xFFFF | c << 16)
        store(pieces, (1, 0), b & 0xFFFF | d << 16)
        a, b, c, d = (a + 0x8000) >> 16, (b + 0x8000) >> 16, (c + 0x8000) >> 16, (d + 0x8000) >> 16
        store(pieces, (2, 0), _bytes(a, b, c, d))

    @inline
    def _sum(rows: Any, row: int, x: int, count: int, weights: Any) -> Any:
        low = full(BLOCK, _HALF, np.int32)
        high = view(full(BLOCK, 0, np.int32), np.int16)  # What overflows would be shifted out.
        for quad in range(count):
            quads = _quads(rows, row + quad, x)
            odd = view(view(quads, np.uint16) >> 8, np.int32)
            low += _sum_short_pairs((quads & 0xFF00FF, full(BLOCK, weights[quad, 0], np.int32)))
            low += _sum_short_pairs((odd, full(BLOCK, weights[quad, 1], np.int32)))
            pairs = _sum_byte_pairs((quads, full(BLOCK, weights[quad, 2], np.int32)))
            high += view(pairs, np.int16)
        return low + (view(high, np.int32) << 16) + (view(high, np.int32) & -0x10000)

else:

    @inline
    def _split(pieces: Any, a: Any, b: Any, c: Any, d: Any) -> None:
        for piece, weight in enumerate((a, b, c, d)):
            store(pieces, (piece, 0), weight)

    @inline
    def _sum(rows: Any, row: int, x: int, count: int, weights: Any) -> Any:
        total = full(BLOCK, _HALF, np.int32)
        for quad in range(count):
            quads = _quads(rows, row + quad, x)
            for place in range(4):
                total += (quads >> 8 * place & 255) * weights[quad, place]
        return total


if LANES > 4:

    @intrinsic
    def _saturate(typing: Any, vector: Any) -> Any:
        """Clip to bytes in four instructions, where LLVM would use eleven."""
        from llvmlite import ir
        from numba import types

        from prefetch.compiled.vectors import Vector

        name = "llvm.x86.avx512.{}.512" if LANES == 16 else "llvm.x86.avx2.{}"
        shorts, octets = (ir.VectorType(ir.IntType(n), 32 * LANES // n) for n in (16, 8))

        def emit(context: Any, builder: Any, values: Any) -> Any:
            a, b, c, d = _registers(builder, values)
            halves = [
                call(builder, name.format("packssdw"), shorts, *two) for two in ((a, b), (c, d))
            ]
            words = builder.bitcast(call(builder, name.format("packuswb"), octets, *halves), a.type)
            # Packing takes four lanes from each register in turn, which this puts back in order.
            order = (at + register for register in range(4) for at in range(0, LANES, 4))
            return builder.bitcast(pick(builder, words, words, order), octets)

        return emitting(Vector(types.uint8, BLOCK), (vector,), emit)

else:

    @inline
    def _saturate(values: Any) -> Any:
        return cast(minimum(maximum(values, 0), 255), np.uint8)


@inline
def convolve(axis: Axis, output: int, rows: Any, first_row: int, x: int) -> Any:
    """A block of one output's pixels, from lane `x` on. `rows` starts at quad `first_row`."""
    index = np.uint64(output)
    weights = axis.weights[index // np.uint64(_BATCH), :, :, index % np.uint64(_BATCH)]
    total = _sum(rows, axis.spans[0, index] - first_row, x, axis.spans[1, index], weights)
    return _saturate(total >> _PRECISION)
