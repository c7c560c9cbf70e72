"""Guesses which files an index stands for, from the names that a dataset holds.

It only looks at attributes and at containers of known types, so none of the dataset's code runs.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

Key = tuple[Any, ...]  # the attributes and positions that lead to a column, or to a row's field
Column = Callable[[Any], Any]  # gives the row of an index, or raises

_MAX_PARTS = 64  # attributes, columns or fields that are looked at in one object


class Rule(NamedTuple):
    """Makes a path of one field's text.

    Attributes:
        depth: How many of the text's last path components are kept. 0 keeps all.
        ending: What is cut off their end, such as an extension that a mask does not share.
        digits: The width that a number is padded to with zeros.
    """

    column: Key
    field: Key
    prefix: str
    suffix: str
    depth: int = 0
    ending: str = ""
    digits: int = 0


class Guesser:
    """One dataset's columns, as they are now."""

    def __init__(self, dataset: Any) -> None:
        self._columns: dict[Key, Column] = {}
        with suppress(Exception):  # Whatever is odd about a dataset only costs a guess.
            self._columns.update(_columns_of(dataset, (), depth=3))

    def path(self, rule: Rule, index: Any) -> str | None:
        with suppress(Exception):
            text = dict(_fields_of(self._columns[rule.column](index)))[rule.field]
            kept = os.sep.join(text.split(os.sep)[-rule.depth :]).removesuffix(rule.ending)
            return rule.prefix + kept.zfill(rule.digits) + rule.suffix
        return None

    def rules_for(self, path: str, indices: Sequence[Any]) -> list[Rule]:
        """The rules by which one of the indices gives `path`. The likeliest comes first."""
        rules = []
        for key, column in self._columns.items():
            for index in indices:
                with suppress(Exception):
                    for field, text in _fields_of(column(index)):
                        if parts := _match(text, path):
                            rules.append(Rule(key, field, *parts))
        return sorted(rules, key=lambda rule: len(rule.prefix + rule.suffix))


def _match(text: str, path: str) -> tuple[Any, ...] | None:
    """The rest of the `Rule` that makes `path` of `text`, if its name holds the text's."""
    start, folders = path.rfind(os.sep) + 1, text.split(os.sep)
    name = folders.pop()
    if text.isdecimal():
        numbers = re.compile(r"\d+").finditer(path, start)
        found = next((number for number in numbers if int(number[0]) == int(text)), None)
        digits = len(found[0]) if found and found[0] != text else 0
        return found and (path[: found.start()], path[found.end() :], 0, "", digits)
    for core in filter(None, (name, name.rpartition(".")[0], name.rpartition("_")[0])):
        if (position := path.find(core, start)) >= 0:
            prefix, depth = path[:position], 1
            while folders and (os.sep + prefix).endswith(os.sep + folders[-1] + os.sep):
                prefix, depth = prefix.removesuffix(folders.pop() + os.sep), depth + 1
            return prefix, path[position + len(core) :], depth if folders else 0, name[len(core) :]
    return None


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


def _fields_of(row: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    kind = type(row)
    if issubclass(kind, (str, int, np.integer, PurePath)):
        if kind.__module__.partition(".")[0] in ("builtins", "numpy", "pathlib"):
            yield key, str(row)
    elif kind in (bytes, np.bytes_):
        yield key, os.fsdecode(row[:4096])
    elif kind is Tensor and not row.ndim and row.is_cpu:
        yield from _fields_of(row.item(), key)
    elif _is(kind, "pyarrow", "Scalar"):
        yield from _fields_of(row.as_py(), key)
    elif len(key) < 2:
        parts: Any = (row if kind is dict else _attributes(row)).items()
        if kind is list or issubclass(kind, tuple) or (kind is np.ndarray and row.ndim == 1):
            parts = enumerate(tuple.__iter__(row) if issubclass(kind, tuple) else row)
        for name, part in islice(parts, _MAX_PARTS):
            yield from _fields_of(part, (*key, name))


def _attributes(value: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        return {} if type(value) is type(sys) else object.__getattribute__(value, "__dict__")
    return {}


def _is(kind: type, library: str, name: str) -> bool:
    """Whether `kind` is that class of the library, or one of the library's own subclasses."""
    is_theirs = kind.__module__.partition(".")[0] == library
    return is_theirs and issubclass(kind, getattr(sys.modules[library], name))
