"""Looks uint8 pixels up in a table of 256 values a channel, at about the speed of memory.

The values are integers of 2 or 4 bytes, which hold the bits of floats. A batch of them outgrows
the cache, so they are written with non-temporal stores, which do not read the old memory first.
"""

import itertools
from typing import Any

import numpy as np

from prefetch.compiled.loops import inline, intrinsic, kernel, loop
from prefetch.compiled.vectors import FAST_TABLES, call, emitting, load, permute, shuffle, where
from prefetch.vision.kernels.probing import probe_pixels

LINE = 64  # bytes in a cache line, and pixels in a step


@intrinsic
def _gather(typing: Any, table: Any, source: Any, x: Any) -> Any:
    """One line of values, for the pixels from `x` on. Any processor can do this."""
    from llvmlite import ir
    from numba.core import cgutils

    from prefetch.compiled.vectors import Vector

    result = Vector(table.dtype, 8 * LINE // table.dtype.bitwidth)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        entries = context.make_array(table)(context, builder, values[0]).data
        pixels = context.make_array(source)(context, builder, values[1])
        line = context.get_value_type(result)(None)
        for lane in range(result.lanes):
            place = builder.add(values[2], values[2].type(lane))
            pixel = builder.load(
                cgutils.get_item_pointer(context, builder, source, pixels, [place])
            )
            value = builder.load(builder.gep(entries, [builder.zext(pixel, place.type)]))
            line = builder.insert_element(line, value, ir.IntType(32)(lane))
        return line

    return emitting(result, (table, source, x), emit)


@intrinsic
def _stream(typing: Any, target: Any, x: Any, line: Any) -> Any:
    """Store a line past the cache. The address of `target[x]` must be a multiple of `LINE`."""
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
def _row(
    source: np.ndarray,
    table: np.ndarray,
    planes: np.ndarray,
    orders: np.ndarray,
    target: np.ndarray,
) -> None:
    count, width = len(source), len(planes)
    head = x = 0
    address: Any = np.int64(target.ctypes.data)
    if target.strides[0] == width and address % width == 0:
        head = x = min(-address % LINE // width, count)
        if FAST_TABLES:  # noqa: SIM102 (Numba drops a branch only if its whole condition is constant.)
            if source.strides[0] == 1 or source.strides[0] == 3:
                while x + LINE <= count:
                    _permute_step(source, planes, orders, target, x)
                    x += LINE
        lanes = LINE // width
        while x + lanes <= count:
            _stream(target, x, _gather(table, source, x))
            x += lanes
    for rest in range(head):
        target[rest] = table[source[rest]]
    for rest in range(np.uint64(x), np.uint64(count)):
        target[rest] = table[source[rest]]


def _look_up(
    pixels: np.ndarray, table: np.ndarray, planes: np.ndarray, orders: np.ndarray, out: np.ndarray
) -> None:
    images, channels, height, _ = pixels.shape
    for image in range(images):
        for channel in range(channels):
            for y in range(height):
                place = image, channel, y
                _row(pixels[place], table[channel], planes[channel], orders, out[place])
    _finish_streaming()


_LOOPS = {
    width: loop(
        f"void(uint8[:, :, :, :], uint{8 * width}[:, ::1], uint8[:, :, ::1], uint8[:, ::1], "
        f"uint{8 * width}[:, :, :, :])"
    )(_look_up)
    for width in (2, 4)
}


def _probe() -> bool:
    interleaved = probe_pixels(3)[None]
    layouts = interleaved, interleaved.copy(), interleaved[..., ::-1]
    for pixels, width in itertools.product(layouts, _LOOPS):
        noise = np.random.default_rng(0).bytes(3 * 256 * width)
        table = np.frombuffer(noise, f"u{width}").reshape(3, 256)
        out = np.zeros(pixels.shape, table.dtype)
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
