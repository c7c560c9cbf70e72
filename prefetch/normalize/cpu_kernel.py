"""Looks uint8 pixels up in a table of 256 values a channel, at about the speed of memory.

The values are integers of 2 or 4 bytes, which hold the bits of floats. A batch of them outgrows
the cache, so they are written with non-temporal stores, which do not read the old memory first.
"""

import itertools
from typing import Any

import numpy as np

from prefetch.compiled.loops import inline, intrinsic, kernel, loop
from prefetch.compiled.vectors import FAST_TABLES, call, emitting, load, permute, shuffle, where

LINE = 64  # bytes in a cache line, and pixels in a step


@intrinsic
def _gather(typing: Any, table: Any, source: Any, x: Any, channels: Any, number: Any) -> Any:
    """Line `number` of the interleaved values for the pixels from `x` on, on any processor.

    `source` is (channels, pixels). The last two arguments are constants.
    """
    from llvmlite import ir
    from numba.core import cgutils

    from prefetch.compiled.vectors import Vector

    result = Vector(table.dtype, 8 * LINE // table.dtype.bitwidth)
    count, size = channels.literal_value, ir.IntType(64)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        entries = context.make_array(table)(context, builder, values[0]).data
        pixels = context.make_array(source)(context, builder, values[1])
        line = context.get_value_type(result)(None)
        for lane in range(result.lanes):
            offset, channel = divmod(number.literal_value * result.lanes + lane, count)
            place = [size(channel), builder.add(values[2], size(offset))]
            pixel = builder.load(cgutils.get_item_pointer(context, builder, source, pixels, place))
            row = builder.gep(entries, [size(256 * channel)])
            value = builder.load(builder.gep(row, [builder.zext(pixel, size)]))
            line = builder.insert_element(line, value, ir.IntType(32)(lane))
        return line

    return emitting(result, (table, source, x, channels, number), emit)


@intrinsic
def _stream(typing: Any, target: Any, x: Any, line: Any) -> Any:
    """Store a line past the cache. It must start `x` values into `target`, and be aligned."""
    from llvmlite import ir
    from numba import types

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        words = ir.VectorType(ir.IntType(64), LINE // 8)
        address = builder.gep(
            context.make_array(target)(context, builder, values[0]).data, [values[1]]
        )
        store = builder.store(
            builder.bitcast(values[2], words), builder.bitcast(address, words.as_pointer()), LINE
        )
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return emitting(types.void, (target, x, line), emit)


@intrinsic
def _finish_streaming(typing: Any) -> Any:
    """On x86, other threads may not see non-temporal stores until a fence."""
    from llvmlite import ir
    from numba import types

    def emit(context: Any, builder: Any) -> Any:
        if builder.module.triple.startswith("x86"):
            call(builder, "llvm.x86.sse.sfence", ir.VoidType())

    return emitting(types.void, (), emit)


def _unpack(size: int, half: int) -> Any:
    """One x86 instruction: alternate two vectors' items from one half of every 16 bytes."""
    starts = itertools.product(range(8 * half, LINE, 16), range(0, 8, size), (0, LINE), range(size))
    return shuffle(map(sum, starts))


_low_bytes, _high_bytes, _low_pairs, _high_pairs = (
    _unpack(size, half) for size in (1, 2) for half in (0, 1)
)


def _orders(width: int) -> np.ndarray:
    """Which byte to load into each lane, so that unpacking leaves the values in order.

    The first row is for planar pixels. The second is for interleaved ones, whose third vector is
    loaded 2 bytes early, to end at the last pixel.
    """
    order = np.arange(LINE).reshape(width, 4, -1).swapaxes(0, 1).ravel()
    return np.stack([order, 3 * order + 2 * (3 * order >= 2 * LINE)]).astype(np.uint8)


_ORDERS = {width: _orders(width) for width in (2, 4)}


@inline
def _byte(planes: np.ndarray, byte: int, pixels: Any) -> Any:
    """One byte of each pixel's value."""
    plane = planes[byte]
    low = permute(load(plane, 0, LINE), load(plane, 64, LINE), pixels)
    high = permute(load(plane, 128, LINE), load(plane, 192, LINE), pixels)
    return where(pixels < 128, low, high)


@inline
def _permute_step(
    source: np.ndarray, planes: np.ndarray, orders: np.ndarray, target: np.ndarray, x: int
) -> None:
    """Convert `LINE` pixels, looking each byte of the values up in a table of its own."""
    if source.strides[0] == 1:
        pixels = load(source, x, LINE)
        pixels = permute(pixels, pixels, load(orders, 0, LINE))
    else:
        order, last = load(orders, LINE, LINE), load(source, 3 * x + 126, LINE)
        pixels = permute(load(source, 3 * x, LINE), load(source, 3 * x + 64, LINE), order)
        pixels = where(order < 128, pixels, permute(last, last, order))
    first, second = _byte(planes, 0, pixels), _byte(planes, 1, pixels)
    low, high = _low_bytes(first, second), _high_bytes(first, second)
    if len(planes) == 2:
        _stream(target, x, low)
        _stream(target, x + 32, high)
    else:
        third, fourth = _byte(planes, 2, pixels), _byte(planes, 3, pixels)
        upper_low, upper_high = _low_bytes(third, fourth), _high_bytes(third, fourth)
        _stream(target, x, _low_pairs(low, upper_low))
        _stream(target, x + 16, _high_pairs(low, upper_low))
        _stream(target, x + 32, _low_pairs(high, upper_high))
        _stream(target, x + 48, _high_pairs(high, upper_high))


@inline
def _one_by_one(
    source: np.ndarray, table: np.ndarray, target: np.ndarray, start: int, stop: int
) -> None:
    """Here and below, `source` and `target` are one row, of shape (channels, pixels)."""
    for x in range(np.uint64(start), np.uint64(stop)):
        for channel in range(len(source)):
            target[channel, x] = table[channel, source[channel, x]]


@inline
def _first_aligned(target: np.ndarray, channels: int) -> int:
    """The first pixel that starts a line. If none does, or the row has gaps, the row's length."""
    address: Any = np.int64(target.ctypes.data)
    count, step = target.shape[1], channels * target.itemsize
    if len(target) == channels and target.strides[1] == step:
        for x in range(min(count, LINE)):
            if (address + x * step) % LINE == 0:
                return x
    return count


@inline
def _planar_row(
    source: np.ndarray,
    table: np.ndarray,
    planes: np.ndarray,
    orders: np.ndarray,
    target: np.ndarray,
) -> None:
    count, lanes = source.shape[1], LINE // target.itemsize
    head = x = _first_aligned(target, 1)
    if FAST_TABLES:  # noqa: SIM102 (Numba drops a branch only if its whole condition is constant.)
        if source.strides[1] == 1 or source.strides[1] == 3:
            while x + LINE <= count:
                _permute_step(source[0], planes, orders, target[0], x)
                x += LINE
    while x + lanes <= count:
        _stream(target, x, _gather(table, source, x, 1, 0))
        x += lanes
    _one_by_one(source, table, target, 0, head)
    _one_by_one(source, table, target, x, count)


@inline
def _interleaved_row(source: np.ndarray, table: np.ndarray, target: np.ndarray) -> None:
    count, lanes = source.shape[1], LINE // target.itemsize
    head = x = _first_aligned(target, 3)
    while x + lanes <= count:
        _stream(target, 3 * x, _gather(table, source, x, 3, 0))
        _stream(target, 3 * x + lanes, _gather(table, source, x, 3, 1))
        _stream(target, 3 * x + 2 * lanes, _gather(table, source, x, 3, 2))
        x += lanes
    _one_by_one(source, table, target, 0, head)
    _one_by_one(source, table, target, x, count)


def _look_up(
    pixels: np.ndarray, table: np.ndarray, planes: np.ndarray, orders: np.ndarray, out: np.ndarray
) -> None:
    images, channels, height, _ = pixels.shape
    for image in range(images):
        if channels > 1 and out.strides[1] == out.itemsize:
            for y in range(height):
                _interleaved_row(pixels[image, :, y], table, out[image, :, y])
            continue
        for channel in range(channels):
            one = slice(channel, channel + 1)
            for y in range(height):
                source, target = pixels[image, one, y], out[image, one, y]
                _planar_row(source, table[one], planes[channel], orders, target)
    _finish_streaming()


_LOOPS = {
    width: loop(
        f"void(uint8[:, :, :, :], uint{8 * width}[:, ::1], uint8[:, :, ::1], uint8[:, ::1], "
        f"uint{8 * width}[:, :, :, :])"
    )(_look_up)
    for width in (2, 4)
}


def _probe() -> bool:
    random = np.random.default_rng(0)
    interleaved = random.integers(256, size=(1, 37, 83, 3), dtype=np.uint8).transpose(0, 3, 1, 2)
    layouts = interleaved, interleaved.copy(), interleaved[..., ::-1]
    for pixels, like, width in itertools.product(layouts, layouts[:2], _LOOPS):
        table = np.frombuffer(random.bytes(3 * 256 * width), f"u{width}").reshape(3, 256)
        out = np.zeros_like(like, table.dtype)
        look_up(pixels, table, out)
        if (out != table[np.arange(3)[:, None, None], pixels]).any():
            return False
    return True


@kernel("lookup", probe=_probe)
def look_up(pixels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Set `out[n, c, y, x] = table[c, pixels[n, c, y, x]]`. The table must be contiguous."""
    images, channels, height, columns = pixels.shape
    if out.shape != pixels.shape or table.shape != (channels, 256):
        raise ValueError(f"the shapes do not fit: {pixels.shape}, {table.shape}, {out.shape}")
    if all(each.strides[2] == columns * each.strides[3] for each in (pixels, out)):
        as_one_row = images, channels, 1, height * columns
        pixels, out = pixels.reshape(as_one_row), out.reshape(as_one_row)
    width = table.itemsize
    planes = table.view(np.uint8).reshape(channels, 256, width).swapaxes(1, 2).copy()
    _LOOPS[width](pixels, table, planes, _ORDERS[width], out)
