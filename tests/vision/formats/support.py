"""Guard pages, mutations, and the comparison of a decoder with Pillow."""

import ctypes
import faulthandler
import io
import mmap
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from random import Random
from unittest import mock

import numpy as np
from PIL import Image

from prefetch.compiled.loops import Loop, thread_scratch
from prefetch.vision import formats

MAX_PIXELS = 40_000  # A mutated header often claims a huge image, which would take long.
_ROOM = 16 << 20


class GuardedMemory:
    """Memory between two pages that kill the process when they are touched."""

    def __init__(self):
        page = mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, _ROOM + 2 * page), np.uint8)
        for guard in (whole[:page], whole[-page:]):
            address, size = ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page)
            assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
        self._memory = whole[page:-page]

    def copy_of(self, array, at_end):
        """A copy with the same strides, whose last or first byte is next to a guard."""
        if array.flags.c_contiguous:
            size, offset = array.nbytes, 0
        else:
            reaches = (np.array(array.shape) - 1) * array.strides
            size, offset = abs(reaches).sum() + array.itemsize, -reaches[reaches < 0].sum()
        start = _ROOM - size if at_end else 0
        copy = np.ndarray(array.shape, array.dtype, self._memory, start + offset, array.strides)
        copy[...] = array
        return copy


@contextmanager
def guard_pages(at_end=True):
    """Give every compiled loop its buffers next to guard pages, and no spare scratch memory."""
    memories = []

    def call(loop, *arguments):
        guarded, results = list(arguments), []
        for index, argument in enumerate(arguments):
            if isinstance(argument, bytes | bytearray | memoryview):
                argument = np.asarray(memoryview(argument))
            if isinstance(argument, np.ndarray):
                while len(memories) <= index:
                    memories.append(GuardedMemory())
                guarded[index] = memories[index].copy_of(argument, at_end)
                if argument.flags.writeable:
                    results.append((argument, guarded[index]))
        outcome = loop.func(*guarded)
        for argument, copy in results:
            argument[...] = copy
        thread_scratch.slots.clear()
        return outcome

    with mock.patch.object(Loop, "__call__", call):
        yield


@contextmanager
def deadline(seconds=30):
    """End the process if a block hangs. pytest's timeout cannot interrupt a compiled loop."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def mutate(data, random, spans=(), tokens=()):
    """`data` with a few changes, each within one of the (start, stop) `spans` or anywhere.

    `tokens` are byte strings that mean something in the format.
    """
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 1, 2, 3, 8))):
        at = random.randrange(*random.choice((*spans, (0, len(data) + 1))))
        old = data[at] if at < len(data) else 0
        values = old ^ 1 << random.randrange(8), old + 1, old - 1, random.randrange(256)
        new = bytes([random.choice((*values, random.choice((0, 1, 2, 4, 16, 127, 255)))) % 256])
        if tokens and random.random() < 0.15:
            new = random.choice(tokens)
        match random.randrange(24):
            case 0:
                data[at:at] = new
            case 1:
                del data[at : at + random.choice((1, 2, 9, 200, len(data)))]
            case 2:
                source = random.randrange(len(data) + 1)
                data[at:at] = data[source : source + random.randrange(80)]
            case 3:
                run = new * random.randrange(40)
                data[at : at + len(run)] = run
            case _:
                data[at : at + len(new)] = new
    return bytes(data)


def random_box(random, size):
    left, top = random.randrange(size[0]), random.randrange(size[1])
    return left, top, random.randint(left + 1, size[0]), random.randint(top + 1, size[1])


def pillows_pixels(data):
    """As (channels, height, width)."""
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(data)))).transpose(2, 0, 1)


def assert_same_within(box, pixels, expected):
    left, top, right, bottom = box
    assert pixels.shape == expected.shape
    assert np.array_equal(pixels[:, top:bottom, left:right], expected[:, top:bottom, left:right]), (
        box
    )


def compare_with_pillow(data, random):
    """Assert that a file which passes `check` loads in Pillow, and that a box has its pixels.

    Returns the decoder, or else a few words on why nothing was compared.
    """
    try:
        decoder = formats.check(data)
    except formats.Unsupported:
        return "left to Pillow"
    if decoder.size[0] * decoder.size[1] > MAX_PIXELS:
        return "too large to try"
    box = random_box(random, decoder.size) if random.random() < 0.7 else (0, 0, *decoder.size)
    pixels, valid = decoder.decode(box, 1)
    try:
        image = Image.open(io.BytesIO(data))
    except Exception:  # The user's `Image.open` raises this before any check.
        return "refused by Image.open"
    assert (decoder.size, decoder.mode) == (image.size, image.mode)
    expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    assert_same_within(box, pixels, expected)
    assert_same_within(valid, pixels, expected)
    return decoder


def run_trials(trial, seeds):
    """Count what `trial(random)` returns for each seed. Even seeds guard each buffer's end."""
    outcomes = Counter()
    for parity in (0, 1):
        with guard_pages(at_end=parity == 0), warnings.catch_warnings(action="ignore"):
            for seed in (seed for seed in seeds if seed % 2 == parity):
                try:
                    outcomes[trial(Random(seed))] += 1
                except Exception as error:
                    error.add_note(f"in {trial.__name__} with seed {seed}")
                    raise
    return outcomes
