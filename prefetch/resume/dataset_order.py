"""Notices that a dataset lists its samples in another order than in the saved run."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.batch.leaves import is_dense
from prefetch.resume.compatibility import length_of
from prefetch.source.generators import hashed

Digests = dict[str, list[int]]  # of a few entries of each list, by its name

_ENTRIES = 16  # about so many are compared
_MOST_WRAPPERS = 8


def digests_of(dataset: Any) -> Digests:
    """Those of the lists whose entries tell samples apart, as indices and paths do."""
    found = ((name, _digests(_spaced(entries))) for name, entries in _lists(dataset))
    return {name: some for name, some in found if len(set(some)) == len(some) > 1}


def reordered(dataset: Any, saved: Digests) -> str | None:
    """The name of a list that has a saved entry in another place.

    Other entries alone are no sign, as the same files may lie in another folder now.
    """
    for name, entries in _lists(dataset):
        if name in saved:
            pairs = zip(saved[name], _digests(_spaced(entries)), strict=False)
            displaced = {then for then, now in pairs if then != now}
            if displaced and not displaced.isdisjoint(_digests(entries)):
                return name
    return None


def _lists(dataset: Any, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """The attributes with an entry for each sample, also in the dataset that it wraps."""
    for attribute, value in list(getattr(dataset, "__dict__", {}).items()):
        if _is_list(value) and len(value) == length_of(dataset):
            yield f"{name}.{attribute}", value
        elif attribute == "dataset" and name.count(".") < _MOST_WRAPPERS:  # It may be a cycle.
            yield from _lists(value, f"{name}.dataset")


def _is_list(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_cpu and is_dense(value) and value.ndim == 1
    return type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1)


def _spaced(entries: Any) -> Any:
    return entries[:: max(len(entries) // _ENTRIES, 1)]


def _digests(entries: Any) -> list[int]:
    values = entries if type(entries) in (list, tuple) else entries.tolist()
    return [hashed(repr(value).encode()) if _names_a_sample(value) else 0 for value in values]


def _names_a_sample(entry: Any) -> bool:
    """Whether it is an index or a path, perhaps with a label. Any other may be slow to print."""
    parts = entry if type(entry) is tuple else (entry,)
    return all(isinstance(part, str | int | float | PurePath | np.number) for part in parts)
