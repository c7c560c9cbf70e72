"""The readers of `torchvision.io`. It decodes, and the cache keeps that."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prefetch.vision.context import current, timed, unpatched
from prefetch.vision.patching import Function, Route
from prefetch.vision.read.reader import ArrayReader, call_library, read
from prefetch.vision.read.unreadable import blame_file

_MODULE = "torchvision.io.image"


class _TensorReader(ArrayReader[torch.Tensor]):
    """A hit has the same strides as a miss, and memory of its own, which can be resized."""

    def to_array(self, result: torch.Tensor) -> tuple[np.ndarray, bytes]:
        order = result.dim_order()
        # `numpy()` would forbid resizing the result.
        return np.from_dlpack(result.permute(order)), bytes(map(order.index, range(result.ndim)))

    def from_array(self, array: np.ndarray, metadata: bytes) -> torch.Tensor:
        return torch.from_numpy(array).clone().permute(*metadata)


def _read_file(original: Function, path: str) -> Any:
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


def _decode_path(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Look a file up in the cache by its path, so that a hit need not open it."""
    module = sys.modules[_MODULE]

    def decode(data: bytes) -> Any:
        with unpatched():
            return module.decode_image(_tensor_of(data), *args[1:], **kwargs) if data else None

    skipped = module.read_file, module.decode_image
    is_known = all(getattr(each, "__globals__", None) is vars(module) for each in skipped)
    if current().cache is None or not (is_known and args and isinstance(args[0], str | Path)):
        return original(*args, **kwargs)
    recipe = f"torchvision {sys.modules['torchvision'].__version__} path {args[1:]} {kwargs}"
    try:
        image = read(str(args[0]), _TensorReader(recipe, decode))
    except RuntimeError as error:
        blame_file(error, args[0])
        raise
    if image is None:
        return original(*args, **kwargs)
    if warn := getattr(module, "_warn_deprecated", None):  # as the skipped code does
        warn()
    return image


def _decode_tensor(original: Function, data: torch.Tensor, *options: Any) -> Any:
    is_bytes = data.dtype == torch.uint8 and data.ndim == 1 and data.is_cpu and data.is_contiguous()
    image = None
    try:
        if is_bytes and current().cache is not None:
            recipe = f"torchvision {sys.modules['torchvision'].__version__} {original} {options}"
            reader = _TensorReader(recipe, lambda _: original(data, *options))
            image = read(np.from_dlpack(data).data, reader)
        return call_library(original, data, *options) if image is None else image
    except RuntimeError as error:
        blame_file(error, getattr(data, "file_name", ""))
        raise


def _encode_tensor(original: Function, *args: Any) -> Any:
    data = original(*args)
    current().files.encoded_sizes.add(len(data))
    return data


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


ROUTES = (
    Route(_MODULE, "read_image", _decode_path),
    Route(_MODULE, "decode_image", _decode_path),
    # All of torchvision's readers end in these operators.
    Route(_MODULE, "torch.ops.image.read_file", _read_file),
    *(
        Route(_MODULE, f"torch.ops.image.decode_{format}", _decode_tensor)
        for format in ("image", "jpeg", "png", "webp")
    ),
    *(
        Route(_MODULE, f"torch.ops.image.encode_{format}", _encode_tensor)
        for format in ("jpeg", "png")
    ),
)
