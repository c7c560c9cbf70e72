"""Notices that a dataset lists its samples in another order than in the saved run."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prefetch.resume.attributes import name_of
from prefetch.resume.compatibility import length_of
from prefetch.source.columns import Column, Key, columns_of, fields_of
from prefetch.source.generators import hashed

Digests = dict[Key, dict[int, int]]  # of a few rows of each column, by their indices

_ROWS = 16  # about so many are compared


def digests_of(dataset: Any) -> Digests:
    """Those of the columns whose rows tell samples apart, as indices and paths do."""
    length = length_of(dataset) or 0
    indices = range(0, length, max(length // _ROWS, 1))
    found = {key: _digests(column, indices) for key, column in columns_of(dataset).items()}
    return {key: rows for key, rows in found.items() if len(set(rows.values())) == len(rows) > 1}


def reordered(dataset: Any, saved: Digests) -> str | None:
    """The name of a column that has a saved row at another index.

    Other rows alone are no sign, as the same files may lie in another folder now.
    """
    for key, column in columns_of(dataset).items() if saved else ():
        then = saved.get(key, {})
        displaced = {digest for _, digest in then.items() - _digests(column, then).items()}
        rows = (_digests(column, [index]).get(index) for index in range(len(dataset)))
        if displaced and not displaced.isdisjoint(rows):
            return name_of(("dataset", *key)).removesuffix(".index")
    return None


def _digests(column: Column, indices: Iterable[int]) -> dict[int, int]:
    """Empty if the column lacks a row, as a list of classes does."""
    digests = {}
    try:
        for index in indices:
            with suppress(ValueError):  # The index is of another part of a `ConcatDataset`.
                digests[index] = hashed(repr([*fields_of(column(index))]).encode())
    except Exception:
        return {}
    return digests
