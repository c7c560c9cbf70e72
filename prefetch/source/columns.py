"""Finds what a dataset holds for each index, such as its list of paths and labels.

It only looks at attributes and at containers of known types, so none of the dataset's code runs.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

Key = tuple[Any, ...]  # the attributes and positions that lead to a column, or to a row's field
Column = Callable[[Any], Any]  # gives the row of an index, or raises

_MAX_PARTS = 64  # attributes, columns or fields that are looked at in one object


def columns_of(dataset: Any) -> dict[Key, Column]:
    """Its columns as they are now. One of a `ConcatDataset` raises ValueError outside its part."""
    columns: dict[Key, Column] = {}
    with suppress(Exception):  # Whatever is odd about a dataset only costs a column.
        columns.update(_columns_of(dataset, (), depth=3))
    return columns


def _columns_of(value: Any, key: Key, depth: int) -> Iterator[tuple[Key, Column]]:
    kind, state = type(value), _attributes(value)
    if kind in (list, tuple, range, np.ndarray, Tensor) or _is(kind, "pyarrow", "ChunkedArray"):
        yield key, value.__getitem__
    elif _is(kind, "pandas", "Series"):
        yield key, value.array.__getitem__
    elif _is(kind, "pandas", "DataFrame"):
        for position, (_, series) in enumerate(islice(value.items(), _MAX_PARTS)):
            yield (*key, position), series.array.__getitem__
    elif issubclass(kind, Subset):
        for _, inner in islice(_columns_of(state["indices"], key, 0), 1):
            yield from _through(inner, _columns_of(state["dataset"], key, depth))
    elif issubclass(kind, ConcatDataset):
        ends = state["cumulative_sizes"]
        for part, start, end in zip(state["datasets"], [0, *ends], ends, strict=False):
            columns = _columns_of(part, (*key, start), depth)
            yield from _through(partial(_position_in, range(start, end)), columns)
    elif _is(kind, "datasets", "Dataset"):  # Hugging Face's
        order = state["_indices"]
        inner = int if order is None else order.table.column(0).__getitem__
        for position, column in enumerate(state["_data"].table.columns):
            yield from _through(inner, _columns_of(column, (*key, position), 0))
    elif depth:
        if kind is dict:
            yield key, value.__getitem__
        if state:
            yield (*key, "index"), lambda index: index
        for name, part in list(islice((value if kind is dict else state).items(), _MAX_PARTS)):
            if type(name) is str:
                yield from _columns_of(part, (*key, name), depth - 1)


def _position_in(part: range, index: Any) -> int:
    return part.index(int(index))  # For any other type, it would compare item by item.


def _through(inner: Column, columns: Iterator[tuple[Key, Column]]) -> Iterator[tuple[Key, Column]]:
    """The columns of a dataset that another one wraps, by the outer one's indices."""
    for key, column in columns:
        yield key, partial(lambda column, index: column(int(inner(index))), column)


def fields_of(row: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """A row's texts, paths and whole numbers, as text."""
    kind = type(row)
    if issubclass(kind, (str, int, np.integer, PurePath)):
        if kind.__module__.partition(".")[0] in ("builtins", "numpy", "pathlib"):
            yield key, str(row)
    elif kind in (bytes, np.bytes_):
        yield key, os.fsdecode(row[:4096])
    elif kind is Tensor and not row.ndim and row.is_cpu:
        yield from fields_of(row.item(), key)
    elif _is(kind, "pyarrow", "Scalar"):
        yield from fields_of(row.as_py(), key)
    elif len(key) < 2:
        parts: Any = (row if kind is dict else _attributes(row)).items()
        if kind is list or issubclass(kind, tuple) or (kind is np.ndarray and row.ndim == 1):
            parts = enumerate(tuple.__iter__(row) if issubclass(kind, tuple) else row)
        for name, part in islice(parts, _MAX_PARTS):
            yield from fields_of(part, (*key, name))


def _attributes(value: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        return {} if type(value) is type(sys) else object.__getattribute__(value, "__dict__")
    return {}


def _is(kind: type, library: str, name: str) -> bool:
    """Whether `kind` is that class of the library, or one of the library's own subclasses."""
    is_theirs = kind.__module__.partition(".")[0] == library
    return is_theirs and issubclass(kind, getattr(sys.modules[library], name))
