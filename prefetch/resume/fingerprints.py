"""Hashes of a stream's batches, which show whether a replay gives the same ones."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from prefetch.subclass import plain

# The kind and the digest of each of a batch's first few fields, by its path.
Fingerprint = dict[str, tuple[str, int]]
# The number and the fingerprint of an epoch's first batch, and of the latest that has one.
Fingerprints = tuple[tuple[int, Fingerprint], ...]

# Which batches are hashed. A hash takes 5-20 µs, and a replay that differs once goes on differing.
_ALWAYS, _THEN_EVERY = 4, 32
_FIELDS, _VALUES = 12, 256


class FingerprintRecorder:
    """Keeps the fingerprints of an epoch's first batch and of a recent one.

    The thread that reads calls it with each batch, and with None for an error.
    """

    def __init__(self, count: int = 0, recorded: Fingerprints = ()) -> None:
        self._count, self._fingerprints = count, recorded

    def __call__(self, batch: Any) -> Fingerprints:
        self._count = count = self._count + 1
        if count <= _ALWAYS or not count % _THEN_EVERY:
            self._fingerprints = (*self._fingerprints[:1], (count, fingerprint(batch)))
        return self._fingerprints


def fingerprint(batch: Any) -> Fingerprint:
    try:
        return dict(islice(_fields(batch, ""), _FIELDS))
    except Exception:  # a container that cannot be looked into is no evidence
        return {}


def _fields(value: Any, path: str) -> Iterator[tuple[str, tuple[str, int]]]:
    if isinstance(value, torch.Tensor):
        tensor = plain(value)
        is_readable = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_nested
        if not is_readable or tensor.layout != torch.strided or tensor.dtype == torch.bfloat16:
            return
        value = tensor.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            array = np.asarray(value)
            is_whole = array.dtype.kind in "iSU" and array.ndim <= 2
            kind = ("tokens" if array.ndim == 2 else "ids") if is_whole else "values"
            sampled = array.flat[:: array.size // _VALUES | 1].tobytes()
            yield path, (kind, zlib.crc32(sampled))
    elif type(value) in (int, str, float):
        yield path, ("values" if type(value) is float else "ids", _digest(value))
    elif isinstance(value, Mapping):
        for key in islice(value, _FIELDS):
            if type(key) in (str, int):
                yield from _fields(value[key], f"{path}.{key}")
    elif isinstance(value, list | tuple):
        if len(value) > 2 and all(type(part) is str for part in value[:_VALUES]):
            yield path, ("ids", _digest([part[:_VALUES] for part in value[:_VALUES]]))
            return
        for index, part in enumerate(value[:_FIELDS]):
            yield from _fields(part, f"{path}.{index}")


def _digest(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def compare(
    saved: Fingerprints, replayed: dict[int, Fingerprint], first_batch: Fingerprint | None
) -> Literal["same", "unsure", "other"]:
    """Judge whether a replay gave the saved run's samples.

    Random augmentation changes values even in a correct replay, but not ids and labels.
    `first_batch` is the first batch of the saved run's first epoch.
    """
    pairs = [(before, replayed.get(number, {})) for number, before in saved]
    differing = [
        {path: before[path][0] for path in before.keys() & now.keys() if before[path] != now[path]}
        for before, now in pairs
    ]
    if not any(differing):
        return "same"
    (first, first_replayed), (last, _) = pairs[0], pairs[-1]
    kinds = {kind for fields in differing for kind in fields.values()}
    matching = first.keys() & first_replayed.keys() - {path for d in differing for path in d}
    # A field that is the same in every batch, such as a mask of ones, proves nothing.
    references = [other for other in (last, first_batch) if other and other != first]
    if any(other.get(path) != first[path] for path in matching for other in references):
        return "unsure" if "ids" in kinds else "same"
    if "ids" in kinds:
        return "other"
    has_restarted = first_replayed == first_batch != first
    if len(pairs) == 1 and any(first[path][0] == "ids" for path in matching):
        return "unsure" if has_restarted else "same"
    return "other" if has_restarted or "tokens" in differing[0].values() else "unsure"
