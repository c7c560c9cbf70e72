"""Guesses which files an index stands for, from the names that a dataset holds."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefetch.source.columns import Key, columns_of, fields_of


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
        self._columns = columns_of(dataset)

    def path(self, rule: Rule, index: Any) -> str | None:
        with suppress(Exception):
            text = dict(fields_of(self._columns[rule.column](index)))[rule.field]
            kept = os.sep.join(text.split(os.sep)[-rule.depth :]).removesuffix(rule.ending)
            return rule.prefix + kept.zfill(rule.digits) + rule.suffix
        return None

    def rules_for(self, path: str, indices: Sequence[Any]) -> list[Rule]:
        """The rules by which one of the indices gives `path`. The likeliest comes first."""
        rules = []
        for key, column in self._columns.items():
            for index in indices:
                with suppress(Exception):
                    for field, text in fields_of(column(index)):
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
