"""Normalization on the CPU, in chunks that stay in the cache between cast, scale and shift.

The loops are NumPy's. Torch's are no faster, and its OpenMP threads spin after every operator,
which doubles or triples the CPU time just when the DataLoader's workers need the cores.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool, lasting_bytes
from prefetch.job import Job
from prefetch.normalize.constants import Constants
from prefetch.normalize.layout import Blocks

_CHUNK = 640 * 1024  # values
_PER_THREAD = 4 * 1024 * 1024  # values that pay for starting a thread
_MAX_THREADS = 4  # more would mostly wait for the GIL
_ROW = 4096  # interleaved pixels for one inner loop
_SERIAL = 32768  # values up to which a torch operator stays on the calling thread
_POOLED = 1024 * 1024  # bytes below which malloc recycles memory by itself

Chunk = tuple[slice, slice, slice]


def can_read(dtype: torch.dtype) -> bool:
    """Whether NumPy has the type, and converts it quickly."""
    return not dtype.is_floating_point or dtype.itemsize >= 4


def allocate(
    pool: BufferPool, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Make an output in recycled memory, as page faults would cost more than the arithmetic."""
    nbytes = shape.numel() * dtype.itemsize
    storage = (lasting_bytes if nbytes < _POOLED else pool.take)(nbytes).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def normalize(source: Tensor, target: Tensor, constants: Constants, blocks: Blocks) -> None:
    sources = _by_channel(source, blocks, blocks.source_interleaved).numpy()
    targets = _by_channel(target, blocks, blocks.target_interleaved)
    convert = _Converter(constants, blocks)
    chunks = _chunks(blocks)

    if target.dtype != constants.table.dtype:
        for chunk in chunks:
            _convert_and_round(convert, sources[chunk], targets[chunk], blocks)
        return

    def drain(array: np.ndarray) -> None:
        for chunk in chunks:  # shared, so a thread that gets less of a core takes fewer chunks
            convert(sources[chunk], array[chunk])

    helpers = min(torch.get_num_threads(), _MAX_THREADS, source.numel() // _PER_THREAD) - 1
    array = targets.numpy()
    jobs = [Job("prefetch-normalize", drain, array) for _ in range(helpers)]
    try:
        drain(array)
    finally:
        for job in jobs:
            job.wait()
    for job in jobs:
        job.result()


class _Converter:
    """Casts, scales and shifts one chunk of shape (images, channels, pixels)."""

    def __init__(self, constants: Constants, blocks: Blocks) -> None:
        self._blocks = blocks
        factors = constants.table.numpy()[:2, : constants.channels]
        if blocks.target_interleaved:
            # An inner loop over three channels would be all overhead.
            self._scale, self._shift = np.tile(factors, min(_ROW, blocks.images * blocks.pixels))
        else:
            self._scale, self._shift = factors[:, :, None]

    @np.errstate(all="ignore")  # torch does not warn of infinities either
    def __call__(self, source: np.ndarray, target: np.ndarray) -> None:
        blocks = self._blocks
        if blocks.target_interleaved and not blocks.source_interleaved:
            for channel in range(blocks.channels):
                np.copyto(target[:, channel], source[:, channel])
        else:
            np.copyto(target, source)

        if blocks.target_interleaved:
            values, width = target.transpose(0, 2, 1).reshape(-1), len(self._scale)
            rest = len(values) % width
            _affine(values[rest:].reshape(-1, width), self._scale, self._shift)
            _affine(values[:rest], self._scale[:rest], self._shift[:rest])
        else:
            _affine(target, self._scale, self._shift)


def _affine(values: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> None:
    values *= scale
    values += shift


def _convert_and_round(
    convert: _Converter, source: np.ndarray, target: Tensor, blocks: Blocks
) -> None:
    """Convert in float32, then round to half precision, which only torch does quickly."""
    exact = torch.empty_like(target, dtype=torch.float32)
    convert(source, exact.numpy())
    if blocks.target_interleaved:
        exact, target = exact.mT, target.mT
    runs = [(target, exact)] if target.is_contiguous() else zip(target[0], exact[0], strict=True)
    for run, values in runs:
        for piece in zip(run.view(-1).split(_SERIAL), values.view(-1).split(_SERIAL), strict=True):
            Tensor.copy_(*piece)


def _by_channel(tensor: Tensor, blocks: Blocks, interleaved: bool) -> Tensor:
    images, channels, pixels = blocks[:3]
    inner = (1, channels) if interleaved else (pixels, 1)
    return tensor.as_strided((images, channels, pixels), (channels * pixels, *inner))


def _chunks(blocks: Blocks) -> Iterator[Chunk]:
    """Slices of several small images, or of a part of a large one. Threads may share them."""
    pixels = max(_CHUNK // blocks.channels, 1)
    images = max(pixels // blocks.pixels, 1)
    chunks = [
        np.s_[image : image + images, :, pixel : pixel + pixels]
        for image in range(0, blocks.images, images)
        for pixel in range(0, blocks.pixels, pixels)
    ]
    return iter(chunks)
