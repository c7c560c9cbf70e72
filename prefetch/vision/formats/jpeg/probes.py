"""Small JPEG files, on which our decoder is compared with a library."""

import functools
import io

import numpy as np
from PIL import Image

from prefetch.vision.context import unpatched
from prefetch.vision.formats.jpeg import standard
from prefetch.vision.formats.jpeg.standard import FREQUENCIES
from prefetch.vision.kernels.probing import probe_pixels

Sampling = tuple[int, int, int]  # components, and the pixels across and down for one of chroma

_MARKER_BYTES = 2
_KEPT_SEGMENTS = range(standard.FIRST_APPLICATION, standard.LAST_APPLICATION + 1)


@functools.cache
def noise_files() -> dict[Sampling, bytes]:
    """Noise in each layout."""
    noise = probe_pixels(3).transpose(1, 2, 0)
    files = {(1, 1, 1): _encode(noise[..., 0], quality=90)}
    for subsampling, factors in enumerate([(1, 1), (2, 1), (2, 2)]):
        files[3, *factors] = _encode(noise, quality=90, subsampling=subsampling)
    return files


@functools.cache
def bright_dots() -> bytes:
    """A gray file whose dots go far beyond white, where builds of libjpeg differ."""
    dots = np.full(probe_pixels(1).shape[1:], 128, np.uint8)
    dots[::9, ::9] = 255
    ones = _encode(dots, quality=100)  # All its quantizers are 1.
    return ones.replace(bytes([1] * FREQUENCIES), bytes([7] * FREQUENCIES), 1)


def with_metadata_of(data: bytes, sampling: Sampling) -> bytes:
    """Noise with the application segments of a checked file: JFIF, EXIF, a profile and so on."""
    noise, parts, position = noise_files()[sampling], [data[:_MARKER_BYTES]], _MARKER_BYTES
    while (code := data[position + 1]) != standard.START_OF_SCAN:
        start, position = position, _end_of_segment(data, position)
        if code in _KEPT_SEGMENTS:
            parts.append(data[start:position])
    parts.append(noise[_end_of_segment(noise, _MARKER_BYTES) :])  # without its own JFIF segment
    return b"".join(parts)


def _end_of_segment(data: bytes, start: int) -> int:
    return start + _MARKER_BYTES + (data[start + 2] << 8 | data[start + 3])


def _encode(pixels: np.ndarray, **options: int) -> bytes:
    with unpatched():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()
