"""Runs the stages, one band at a time: from a file or its packed form, to the pixels of a box."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from prefetch.compiled.loops import helper, inline, kernel, loop, scratch, thread_scratch
from prefetch.compiled.vectors import carve
from prefetch.vision.formats.jpeg import bitpacking, colour, header, idct, probes, scan
from prefetch.vision.formats.jpeg.layout import (
    GROUP_SIZE,
    GROUP_WIDTH,
    Layout,
    bands_of,
    clip,
    divide_up,
    groups_of,
    place_of,
    reach_of,
    strip_count,
)
from prefetch.vision.formats.jpeg.standard import FREQUENCIES
from prefetch.vision.formats.jpeg.words import as_word
from prefetch.vision.plan import Box, Pixels

# What the loops return. A positive number asks for that much scratch memory.
_DONE, _REFUSED = 0, -1
_NO_BODY, _NO_OFFSETS = np.empty(0, np.uint8), np.empty(0, np.int64)


class _Workspace(NamedTuple):
    """The arrays of the stages from dequantizing on. `work` holds one group."""

    quantizers: np.ndarray
    work: np.ndarray
    planes: np.ndarray


@inline
def _carve_workspace(memory: np.ndarray, layout: Layout) -> tuple[_Workspace, int]:
    quantizers, used = carve(memory, 0, (layout.components, FREQUENCIES), np.int32)
    work, used = carve(memory, used, (GROUP_SIZE,), np.int32)
    planes, used = colour.carve_planes(memory, used, layout)
    return _Workspace(quantizers, work, planes), used


@helper
def _widen(quantizers: np.ndarray, wide: np.ndarray) -> None:
    for component in range(len(wide)):
        for frequency in range(FREQUENCIES):
            wide[component, frequency] = quantizers[component * FREQUENCIES + frequency]


@inline
def _transform(space: _Workspace, component: int, row: int, column: int) -> None:
    top, left = colour.row_in(space.planes, row), colour.MARGIN + column * GROUP_WIDTH
    idct.transform(space.work, space.planes[component], top, left)


@loop("boolean(uint8[::1], int64[::1], uint8[::1])")
def _read_header(data: np.ndarray, fields: np.ndarray, quantizers: np.ndarray) -> bool:
    return header.read(data, fields, quantizers)


@loop(
    "int64(uint8[::1], int64[::1], uint8[::1], int64, int64, int64, int64,"
    " uint8[::1], uint8[::1], int64[::1], uint8[::1])"
)
def _decode_file(
    data: np.ndarray,
    fields: np.ndarray,
    quantizers: np.ndarray,
    left: int,
    top: int,
    right: int,
    bottom: int,
    pixels: np.ndarray,
    body: np.ndarray,
    offsets: np.ndarray,
    memory: np.ndarray,
) -> int:
    """Decode a box. Given `offsets`, also pack every band into `body`, and note where each ends."""
    layout = header.layout_in(fields)
    space, used = _carve_workspace(memory, layout)
    reader, used = scan.carve_scan(memory, used, data, fields)
    if used > len(memory):
        return used
    _widen(quantizers, space.quantizers)
    whole, box = (0, 0, layout.width, layout.height), clip(layout, (left, top, right, bottom))
    is_packing, reach = len(offsets) > 0, reach_of(layout, box)
    wanted = whole if is_packing else reach
    scan.start(reader, wanted != whole)
    size = as_word(0)
    for band in range(bands_of(layout, wanted)[1]):
        for strip in range(strip_count(layout)):
            first, last = groups_of(layout, wanted, band, strip)
            for column in range(first, last):
                idct.clear(reader.groups[strip, column])
        if not scan.read_band(reader, layout, band, wanted):
            return _REFUSED
        for strip in range(strip_count(layout)):
            component, row = place_of(layout, band, strip)
            first, last = groups_of(layout, wanted, band, strip)
            first_shown, last_shown = groups_of(layout, reach, band, strip)
            for column in range(first, last):
                group = reader.groups[strip, column]
                if not idct.dequantize(group, space.quantizers[component], space.work):
                    return _REFUSED
                if first_shown <= column < last_shown:
                    _transform(space, component, row, column)
                if is_packing:
                    size = bitpacking.pack(group, body, size)
        colour.convert_band(space.planes, layout, band, box, pixels)
        if is_packing:
            bitpacking.pad(body, size)
            size = offsets[band + 1] = size + bitpacking.PADDING
    return _DONE


@loop(
    "int64(uint8[::1], int64, int64, int64, int64, int64, uint8[::1], int64, int64, int64, int64,"
    " uint8[::1], uint8[::1])"
)
def _decode_packed(
    body: np.ndarray,
    width: int,
    height: int,
    components: int,
    across: int,
    down: int,
    quantizers: np.ndarray,
    left: int,
    top: int,
    right: int,
    bottom: int,
    pixels: np.ndarray,
    memory: np.ndarray,
) -> int:
    layout = Layout(width, height, components, across, down)
    space, used = _carve_workspace(memory, layout)
    if used > len(memory):
        return used
    _widen(quantizers, space.quantizers)
    whole, box = (0, 0, width, height), clip(layout, (left, top, right, bottom))
    reach = reach_of(layout, box)
    first_band, last_band = bands_of(layout, reach)
    end = as_word(0)
    for band in range(first_band, last_band):
        for strip in range(strip_count(layout)):
            component, row = place_of(layout, band, strip)
            first, last = groups_of(layout, reach, band, strip)
            for column in range(groups_of(layout, whole, band, strip)[1]):
                start = end
                if start + bitpacking.WIDTHS_BYTES > len(body):
                    return _REFUSED
                end += bitpacking.packed_size(body, start)
                if end + bitpacking.PADDING > len(body):
                    return _REFUSED
                if first <= column < last:
                    bitpacking.unpack(body, start, space.quantizers[component], space.work)
                    _transform(space, component, row, column)
        colour.convert_band(space.planes, layout, band, box, pixels)
        end += bitpacking.PADDING
    return _DONE if end == len(body) else _REFUSED


def _allocate(layout: Layout) -> tuple[np.ndarray, Pixels]:
    """Memory for the loops to write an image to, and the image in it."""
    width, height, channels = layout[:3]
    memory = np.empty(height * width * channels + colour.OVERSHOOT, np.uint8)
    strides = 1, width * channels, channels
    return memory, np.ndarray((channels, height, width), np.uint8, memory, 0, strides)


class Baseline(NamedTuple):
    """A file that has passed `header.read`. Its methods return None if the scan is irregular."""

    layout: Layout
    data: bytes
    fields: np.ndarray
    quantizers: np.ndarray

    def decode(
        self, box: Box, body: np.ndarray = _NO_BODY, offsets: np.ndarray = _NO_OFFSETS
    ) -> Pixels | None:
        """The whole image, of which only `box` is valid."""
        memory, pixels = _allocate(self.layout)
        arguments = self.data, self.fields, self.quantizers, *box, memory, body, offsets
        if (status := _decode_file(*arguments, thread_scratch.slots[0])) > 0:
            status = _decode_file(*arguments, scratch((status,)))
        return pixels if status == _DONE else None

    def pack(self, box: Box) -> tuple[np.ndarray, np.ndarray, Pixels] | None:
        """The packed bands, the offsets of their starts and end, and the pixels of `decode`."""
        layout = self.layout
        bands = bands_of(layout, (0, 0, layout.width, layout.height))[1]
        groups = strip_count(layout) * divide_up(layout.width, GROUP_WIDTH)
        most = bands * (groups * bitpacking.MAX_GROUP_BYTES + bitpacking.PADDING)
        body, offsets = np.empty(most, np.uint8), np.zeros(bands + 1, np.int64)
        pixels = self.decode(box, body, offsets)
        return None if pixels is None else (body[: offsets[-1]], offsets, pixels)


def _probe() -> bool:
    """Whether both routes give Pillow's pixels, in all of each image and in a part."""
    for data in (*probes.noise_files().values(), probes.bright_dots()):
        if (file := read_header(data)) is None:
            return False
        width, height, channels = file.layout[:3]
        mode = "L" if channels == 1 else "RGB"
        image = Image.frombytes(mode, (width, height), data, "jpeg", mode, "")
        expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        whole, part = (0, 0, width, height), file.decode((33, 17, 70, 35))
        if part is None or (part != expected)[:, 17:35, 33:70].any():
            return False
        if (packed := file.pack(whole)) is None:
            return False
        unpacked = decode_packed(packed[0].data, file.layout, file.quantizers.tobytes(), whole)
        if (packed[2] != expected).any() or unpacked is None or (unpacked != expected).any():
            return False
    return True


@kernel("jpeg", probe=_probe, is_urgent=True)
def read_header(data: bytes) -> Baseline | None:
    """None unless Pillow is sure to raise no error, and the stages can decode such a file."""
    fields, quantizers = np.zeros(header.FIELD_COUNT, np.int64), np.zeros(3 * FREQUENCIES, np.uint8)
    if not _read_header(data, fields, quantizers):
        return None
    return Baseline(Layout(*fields[: len(Layout._fields)].tolist()), data, fields, quantizers)


@kernel("packed jpeg", probe=_probe, is_urgent=True)
def decode_packed(
    bands: bytes | memoryview, layout: Layout, quantizers: bytes, box: Box
) -> Pixels | None:
    """The whole image, of which only `box` is valid. None unless `bands` are those that it needs.

    The caller vouches for a supported layout, with 64 quantizers for each component.
    """
    memory, pixels = _allocate(layout)
    arguments = bands, *layout, quantizers, *box, memory
    if (status := _decode_packed(*arguments, thread_scratch.slots[0])) > 0:
        status = _decode_packed(*arguments, scratch((status,)))
    return pixels if status == _DONE else None
