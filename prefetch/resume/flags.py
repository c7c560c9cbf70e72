"""Digests of a dataset's variables, which show whether it has set itself up as the saved one had.

They are evidence only. To restore a variable would part it from the data that it describes.
"""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.resume.attributes import Path

# A number for a value that could name an epoch or a position, and else a word for its kind.
Flags = dict[Path, int | str]


def flags_of(variables: Mapping[Path, Any]) -> Flags:
    process = os.getpid()
    return {path: _flag(value, process) for path, value in variables.items()}


def _flag(value: Any, process: int) -> int | str:
    kind = type(value)
    if kind is bool:
        return str(value)
    if kind is int and value == process:  # of a dataset that sets itself up once in each
        return "this process"
    if kind is tuple and len(value) <= 4:
        parts = [_flag(part, process) for part in value]
        return _digest(parts) if int in map(type, parts) else str(parts)
    if kind is int:
        return value % (1 << 64)
    # To read a device's tensor would wait for the step, or end a forked worker.
    is_scalar = kind is Tensor and value.is_cpu and not value.ndim
    if is_scalar or issubclass(kind, float | np.number | str):
        return _digest(value[-200:] if kind is str else value)
    return kind.__name__


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
