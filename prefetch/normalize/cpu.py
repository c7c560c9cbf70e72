"""Conversion on the CPU: by the lookup kernel, or by NumPy in chunks that stay in the cache.

Torch's loops are no faster than NumPy's, and its OpenMP threads spin after every operator, which
doubles or triples the CPU time just when the DataLoader's workers need the cores.
"""

import itertools
from collections.abc import Callable
from functools import partial
from types import EllipsisType

import numpy as np
import torch
from torch import Tensor

from prefetch.buffers import BufferPool, lasting_bytes
from prefetch.compiled.registry import Answer, registry
from prefetch.job import Job
from prefetch.normalize.formula import Steps
from prefetch.normalize.layout import Blocks

_CACHED = 640 * 1024  # values in a chunk that stays in the cache from one pass to the next
_TAKEN = 96 * 1024  # values in one whose int64 indices, which NumPy makes, stay there
_STREAMED = 2 * 1024 * 1024  # values in one for the kernel, which makes a single pass
_PER_THREAD = 4 * 1024 * 1024  # values that pay for starting a thread
_MAX_THREADS = 4  # more would mostly wait for the GIL
_WORTH_A_KERNEL = 2**17  # values below which compiling a kernel would never pay off
_ROW = 4096  # interleaved pixels for one inner loop
_SERIAL = 32768  # values up to which a torch operator stays on the calling thread
_POOLED = 1024 * 1024  # bytes below which malloc recycles memory by itself

# NumPy has no bfloat16, so a lookup copies the values as integers of the same width.
_INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}

Chunk = tuple[slice, EllipsisType, slice]

registry.modules.append("prefetch.normalize.cpu_kernel")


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


def bits(tensor: Tensor) -> np.ndarray:
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def find_kernel(values: int, dtype: torch.dtype) -> Answer:
    """The lookup kernel for so many values of this type, or the reason to do without."""
    if values < _WORTH_A_KERNEL:
        return "few pixels"
    return registry["lookup"] if dtype.itemsize in (2, 4) else "no kernel for this dtype"


def path_of(kernel: Answer) -> str:
    return f"NumPy ({kernel})" if isinstance(kernel, str) else "Numba kernel"


def take(pixels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """What the kernel does, in NumPy."""
    # No index is out of range, but the default mode would write through a buffer.
    for channel, row in enumerate(table):
        row.take(pixels[:, channel], out=out[:, channel], mode="clip")


def look_up(kernel: Answer, source: Tensor, table: Tensor, target: Tensor, blocks: Blocks) -> None:
    sources, targets = blocks.views(source, target)
    pixels, out = sources.numpy()[:, :, None], bits(targets)[:, :, None]
    rows = bits(table.expand(blocks.channels, -1).contiguous())
    convert, size = (take, _TAKEN) if isinstance(kernel, str) else (kernel, _STREAMED)
    _on_threads(lambda chunk: convert(pixels[chunk], rows, out[chunk]), blocks, size)


def compute(steps: Steps, source: Tensor, target: Tensor, blocks: Blocks) -> None:
    """Cast `source` to the type of the steps' numbers, apply them, and round to `target`."""
    source, target = blocks.views(source, target)
    if blocks.target_interleaved:  # An inner loop over three channels would be all overhead.
        numbers = np.tile(steps.numbers, min(_ROW, blocks.images * blocks.pixels))
    else:
        numbers = steps.numbers[:, :, None]
    values, apply = source.numpy(), partial(_apply, Steps(steps.ufuncs, numbers), blocks)
    if target.itemsize >= 4:
        out = target.numpy()
        _on_threads(lambda chunk: apply(values[chunk], out[chunk]), blocks, _CACHED)
        return
    for chunk in _chunks(blocks, _CACHED):
        exact = torch.empty_like(target[chunk], dtype=torch.float32)
        apply(values[chunk], exact.numpy())
        _round(exact, target[chunk], blocks)


@np.errstate(all="ignore")  # torch does not warn of infinities either
def _apply(steps: Steps, blocks: Blocks, source: np.ndarray, target: np.ndarray) -> None:
    if blocks.target_interleaved and not blocks.source_interleaved:
        for channel in range(blocks.channels):
            np.copyto(target[:, channel], source[:, channel])
    else:
        np.copyto(target, source)
    parts = [target]
    if blocks.target_interleaved:
        flat, width = target.transpose(0, 2, 1).reshape(-1), steps.numbers.shape[1]
        rest = len(flat) % width
        parts = [part for part in (flat[:rest], flat[rest:].reshape(-1, width)) if part.size]
    for part, (ufunc, numbers) in itertools.product(parts, zip(*steps, strict=True)):
        ufunc(part, numbers[..., : part.shape[-1]], out=part)


def _round(exact: Tensor, target: Tensor, blocks: Blocks) -> None:
    """Only torch rounds to half precision quickly."""
    if blocks.target_interleaved:
        exact, target = exact.mT, target.mT
    runs = [(target, exact)] if target.is_contiguous() else zip(target[0], exact[0], strict=True)
    for run, values in runs:
        for piece in zip(run.view(-1).split(_SERIAL), values.view(-1).split(_SERIAL), strict=True):
            Tensor.copy_(*piece)


def _on_threads(convert: Callable[[Chunk], None], blocks: Blocks, size: int) -> None:
    chunks = iter(_chunks(blocks, size))

    def drain() -> None:
        for chunk in chunks:  # shared, so a thread that gets less of a core takes fewer chunks
            convert(chunk)

    values = blocks.images * blocks.channels * blocks.pixels
    helpers = min(torch.get_num_threads(), _MAX_THREADS, values // _PER_THREAD) - 1
    jobs = [Job("prefetch-normalize", drain) for _ in range(helpers)]
    try:
        drain()
    finally:
        for job in jobs:
            job.wait()
    for job in jobs:
        job.result()


def _chunks(blocks: Blocks, size: int) -> list[Chunk]:
    """Slices of about `size` values: several small images, or a part of a large one."""
    pixels = max(size // blocks.channels, 1)
    images = max(pixels // blocks.pixels, 1)
    return [
        np.s_[image : image + images, ..., pixel : pixel + pixels]
        for image in range(0, blocks.images, images)
        for pixel in range(0, blocks.pixels, pixels)
    ]
