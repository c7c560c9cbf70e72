"""The readers of `torchvision.io`. They return lazy uint8 tensors where our decoders apply."""

import sys
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prefetch.vision.cache.file import CachedFile
from prefetch.vision.cache.image import CachedImage
from prefetch.vision.context import current, note_off, timed, unpatched
from prefetch.vision.formats import SIGNATURES, SUFFIXES, Decoder
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.patches.floats import lazy_uint8
from prefetch.vision.patching import Function
from prefetch.vision.plan import Operations, Pixels, Plan, Source
from prefetch.vision.read.arrays import ImageReader
from prefetch.vision.read.decode_ahead import AheadDecoder
from prefetch.vision.read.reader import read
from prefetch.vision.read.unreadable import blame_file

MODULE = "torchvision.io.image"


class _TensorReader(ImageReader[torch.Tensor]):
    """Its tensors have the library's strides, and memory of their own, which can be resized."""

    def pixels_in(self, result: torch.Tensor) -> Pixels | None:
        is_usual = result.dtype is torch.uint8 and result.permute(1, 2, 0).is_contiguous()
        return result.numpy() if is_usual else None

    def from_decoder(self, decoder: Decoder, operations: Operations) -> torch.Tensor:
        decoder = AheadDecoder(decoder) if current().files.decoding else decoder
        return _lazy(EncodedImage(decoder, is_draft=False), operations)

    def from_cache(self, file: CachedFile, operations: Operations) -> torch.Tensor:
        file.read_unless_served()
        current().files.put_off(file.origin)
        return _lazy(CachedImage(file), operations)

    def to_array(self, result: torch.Tensor) -> tuple[np.ndarray, bytes]:
        order = result.dim_order()
        # `numpy()` would forbid resizing the result.
        return np.from_dlpack(result.permute(order)), bytes(map(order.index, range(result.ndim)))

    def from_array(self, array: np.ndarray, metadata: bytes) -> torch.Tensor:
        return torch.from_numpy(array).clone().permute(*metadata)


def _lazy(source: Source, operations: Operations) -> torch.Tensor:
    current().images.add_source(source.nbytes)
    return lazy_uint8(reduce(Plan.then, operations, Plan(source, source.size, source.mode)))


def read_file(original: Function, path: str) -> Any:
    data: Any = None
    with timed("reading"):
        with suppress(OSError):  # The reader meets the error again, and it refuses an empty file.
            if (file := current().files.ahead.take(path)) is not None and file.data:
                data = _tensor_of(file.data)
        try:
            data = original(path) if data is None else data
        except RuntimeError as error:
            blame_file(error, path)
            raise
    data.file_name = path  # for the decoder's errors
    return data


def decode_path(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Read by path, which spares the bytes' tensor, and a cache hit the opening of its file."""
    module = sys.modules[MODULE]

    def decode(data: bytes) -> Any:
        with unpatched():
            return module.decode_image(_tensor_of(data), *args[1:], **kwargs) if data else None

    skipped = module.read_file, module.decode_image
    is_known = all(getattr(each, "__globals__", None) is vars(module) for each in skipped)
    if not (is_known and args and isinstance(args[0], str | Path)):
        return original(*args, **kwargs)
    recipe = f"torchvision {sys.modules['torchvision'].__version__} path {args[1:]} {kwargs}"
    reader = _TensorReader(recipe, decode)
    reader.is_quicker = str(args[0]).lower().endswith(SUFFIXES)
    if not reader.is_quicker and current().cache is None:
        return original(*args, **kwargs)
    try:
        image = read(str(args[0]), reader)
    except RuntimeError as error:
        blame_file(error, args[0])
        raise
    if image is None:
        return original(*args, **kwargs)
    if warn := getattr(module, "_warn_deprecated", None):  # as the skipped code does
        warn()
    return image


def decode_tensor(original: Function, data: torch.Tensor, *options: Any) -> Any:
    is_bytes = data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu and data.is_contiguous()
    image = None
    try:
        if is_bytes:
            recipe = f"torchvision {sys.modules['torchvision'].__version__} {original} {options}"
            reader = _TensorReader(recipe, lambda file: original(_tensor_of(file), *options))
            content = np.from_dlpack(data).data
            reader.is_quicker = content[:8].tobytes().startswith(SIGNATURES)
            image = read(content, reader)
        if image is None:
            note_off("decode", "torchvision.io decodes this file")
            with timed("decoding"):
                return original(data, *options)
        return image
    except RuntimeError as error:
        blame_file(error, getattr(data, "file_name", ""))
        raise


def encode_tensor(original: Function, *args: Any) -> Any:
    data = original(*args)
    current().files.encoded_sizes.add(len(data))
    return data


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
