"""A float image as uint8 pixels and a table, which holds the value for each of the 256 levels.

A pointwise operation is recorded by applying the user's own function to the table.
"""

import io
import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch.forking import cached_property
from prefetch.normalize import lookup
from prefetch.subclass import plain
from prefetch.vision.context import unpatched
from prefetch.vision.plan import Pixels
from prefetch.vision.plan.jobs import PendingPixels, queued
from prefetch.vision.plan.runner import copy_pixels

PLANAR, INTERLEAVED = (0, 1, 2), (1, 2, 0)  # the order of C, H and W in memory

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_MAX_TABLES = 512  # A scalar that is drawn for each sample makes new ones without end.
_MAX_CONSTANTS = 64


class Table:
    """Holds `values` of shape (channels, 256), which never change. Get one from `table_of`."""

    def __init__(self, dtype: torch.dtype, data: bytes) -> None:
        self.dtype, self._data = dtype, data
        self.values = torch.frombuffer(bytearray(data), dtype=dtype).view(-1, 256)
        self.channels = len(self.values)
        self._casts = {dtype: self.values}

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.dtype, self._data)

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._casts:
            self._casts[dtype] = self.values.to(dtype)
        return self._casts[dtype]

    @cached_property
    def scale(self) -> float | None:
        """1 or 255 if the values only run from 0 to that. None if they are normalized."""
        ends = {(low, round(high, 3)) for low, high in self.values[:, ::255].tolist()}
        return ends.pop()[1] if ends in ({(0, 1)}, {(0, 255)}) else None


@lru_cache(_MAX_TABLES)
def _interned(dtype: torch.dtype, data: bytes) -> Table:
    """The one `Table` with this content. The device recognizes an uploaded table by identity."""
    return Table(dtype, data)


def table_of(values: Tensor) -> Table:
    return _interned(values.dtype, values.contiguous().view(torch.uint8).numpy().tobytes())


@lru_cache(8)
def levels(channels: int) -> Table:
    """The table of a uint8 image, in which each level stands for itself."""
    return _interned(torch.uint8, bytes(range(256)) * channels)


class _KeyPickler(pickle.Pickler):
    """Pickles plain values, and small arrays and tensors. Raises TypeError for anything else."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is tuple or kind is torch.dtype:
            return NotImplemented
        is_tensor = kind is Tensor and value.is_cpu and not value.requires_grad
        is_array = kind is np.ndarray or isinstance(value, np.generic)
        if (is_tensor or is_array) and math.prod(value.shape) <= _MAX_CONSTANTS:
            return tuple, ((kind.__name__, str(value.dtype), value.tolist()),)
        raise TypeError(f"a {kind.__name__} is not a small constant")


class Derived(NamedTuple):
    table: Table
    kind: type[Tensor]  # the class that the function returned


_derived: dict[Hashable, Derived | None] = {}


def derive_table(
    table: Table, name: object, constants: object, function: Callable[[Tensor], Any]
) -> Derived | None:
    """The table after `function`, which maps a (C, H, W) tensor to floats, pixel by pixel.

    The result is remembered under `name` and `constants`, which must say all about the function.
    None means that the caller has to run it on the real image, also to get its error.
    """
    try:
        if constants is not None:
            _KeyPickler(file := io.BytesIO()).dump(constants)  # equal only if they compute the same
            constants = file.getvalue()
        key = table, name, constants, torch.get_default_dtype()
        return _derived[key]
    except TypeError:
        return None
    except KeyError:
        if len(_derived) >= _MAX_TABLES:
            _derived.clear()
    derived = _derived[key] = _tabulate(table.values, function)
    return derived


def _tabulate(values: Tensor, function: Callable[[Tensor], Any]) -> Derived | None:
    """Apply `function` to a table's values. None unless it is pointwise and gives floats.

    It runs on a dense row and on a column with gaps, which torch computes in its vectorized and in
    its scalar loop. An image meets both loops, so they have to agree. A constant that varies over
    the image fits only one of the two shapes.
    """
    try:
        with unpatched():
            row = function(values[:, None].clone())
            column = function(torch.stack([values, values], -1)[..., :1])
    except Exception:
        return None
    if not isinstance(row, Tensor) or row.dtype not in _FLOATS or not row.is_cpu or not len(row):
        return None
    if row.shape[1:] != (1, 256) or column.shape != (len(row), 256, 1):
        return None
    table = table_of(plain(row)[:, 0])
    return Derived(table, type(row)) if table is table_of(plain(column)[..., 0]) else None


class Patch(NamedTuple):
    """Floats that were written over a box of an image, as random erasing does."""

    box: tuple[slice, ...]
    values: Tensor


class Frame(NamedTuple):
    """One float image. Its `pixels` have the shape (C, H, W) and any strides, and never change."""

    pixels: Pixels | PendingPixels
    table: Table
    patches: tuple[Patch, ...] = ()


class Floats(NamedTuple):
    """The value of a lazy tensor: frames of one shape and dtype, and the dimensions before theirs.

    Attributes:
        order: That of the real tensor's memory, on which `randn_like`, `view` and sums depend.
    """

    frames: list[Frame]
    outer: tuple[int, ...] = ()
    order: tuple[int, ...] = PLANAR

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outer + self.frames[0].pixels.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.frames[0].table.dtype

    @property
    def is_normalized(self) -> bool:
        return self.frames[0].table.scale is None

    def map(
        self, name: object, constants: object, function: Callable[[Tensor], Any]
    ) -> "Floats | None":
        """The result of a pointwise function. See `derive_table`."""
        frames, source, derived = [], None, None
        for frame in self.frames:
            if frame.table is not source:
                source, derived = frame.table, derive_table(frame.table, name, constants, function)
            if derived is None or source is None or frame.patches:
                return None
            pixels = queued(frame.pixels) if source.dtype is torch.uint8 else frame.pixels
            if pixels.shape[0] != derived.table.channels:  # Three means make three of gray.
                if self.order != PLANAR:
                    return None
                pixels = np.broadcast_to(
                    np.asarray(pixels), (derived.table.channels, *pixels.shape[1:])
                )
            frames.append(Frame(pixels, derived.table))
        return Floats(frames, self.outer, self.order)

    def select(self, index: tuple[Any, ...]) -> "Floats | None":
        """`self[index]`, where `index` ends in three slices. Their steps may be negative."""
        frames, outer, box = self.frames, self.outer, index[-3:]
        if len(index) > 3:
            chosen = np.arange(len(frames)).reshape(outer)[index[:-3]]
            frames, outer = [frames[position] for position in chosen.ravel().tolist()], chosen.shape
        if box != (slice(None),) * 3:
            rows, cut = box[0], []
            for pixels, table, patches in frames:
                if patches or 0 in (pixels := pixels[box]).shape:
                    return None
                part = table if rows == slice(None) else _rows(table, *rows.indices(table.channels))
                cut.append(Frame(pixels, part))
            frames = cut
        return Floats(frames, outer, self.order) if frames else None

    def empty(self, device: str) -> Tensor:
        """A tensor with the real one's shape, strides and dtype."""
        count = len(self.outer)
        layout = *range(count), *(count + dim for dim in self.order)
        return torch.empty_permuted(self.shape, layout, dtype=self.dtype, device=device)

    def queue(self) -> None:
        """Let the pool share the work on the pixels, which will soon be needed."""
        for frame in self.frames:
            queued(frame.pixels)

    def compute(self) -> Tensor:
        with torch.inference_mode(False):  # The tensor may be edited after such a block.
            values = self.empty("cpu")
        return self.write_into(values)

    def write_into(self, values: Tensor) -> Tensor:
        """Fill a CPU tensor of this shape and dtype, and return it."""
        if len(self.frames) > 1:
            self.queue()
        for position, (pixels, table, patches) in enumerate(self.frames):
            image = image_at(values, position)
            if table.dtype is torch.uint8:
                copy_pixels(np.asarray(pixels), _bytes_of(image))
            else:
                lookup.on_cpu(np.asarray(pixels), table.values, image)
            for box, patch in patches:
                image[box] = patch
        return values


def _bytes_of(image: Tensor) -> Pixels:
    """A view of a uint8 tensor. `numpy()` would forbid resizing the tensor from then on."""
    layout = {"shape": tuple(image.shape), "strides": image.stride(), "typestr": "|u1"}
    interface = layout | {"data": (image.data_ptr(), False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=image))


@lru_cache(16)
def _rows(table: Table, start: int, stop: int, step: int) -> Table:
    return table_of(table.values[list(range(start, stop, step))])


def frames_of(pixels: Pixels, tables: Sequence[Table]) -> list[Frame]:
    """Split pixels of shape (..., C, H, W). There is one table for all, or one for each image."""
    images = pixels.reshape(-1, *pixels.shape[-3:])
    return [Frame(image, tables[index % len(tables)]) for index, image in enumerate(images)]


def image_at(values: Tensor, position: int) -> Tensor:
    """A view of one (C, H, W) image, counting through all the dimensions before those."""
    if values.ndim < 5:
        return values if values.ndim == 3 else values[position]
    return values[tuple(map(int, np.unravel_index(position, values.shape[:-3])))]
