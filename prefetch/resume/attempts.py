"""Takes back an attempt to load a batch, in a dataset that sets itself up as it loads."""

import os
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.source.generators import Generators

_UNSET = object()
_MOST_VARIABLES = 320  # A longer dict holds samples.
_NUMBERS = (int, float, np.integer)


def flags_beside(starts: dict[str, Any], rngs: Iterable[Path]) -> dict[Path, Any]:
    """The numbers in the objects on the way to these RNGs, such as the epoch of their seed."""
    process = os.getpid()
    return {
        (*owner, name): _portable(value, process)
        for owner in dict.fromkeys(path[:-1] for path in _prefixes(rngs))
        for name, value in _variables(starts, owner).items()
        if _is_flag(value) and type(name) is str
    }


class Attempts:
    """The attempts at one batch. They keep the setup that the saved run had done, and no other.

    Any other is due in that run too, as for a new epoch, and must happen again in the last
    attempt. So a flag that has not got its saved value is taken back, as is an RNG that the state
    lacks. If the dataset then leaves it so, it was part of a setup that is kept, and returns.
    """

    def __init__(
        self,
        starts: dict[str, Any],
        rngs: Mapping[Path, Any],
        saved_flags: Mapping[Path, Any],
        places: Iterable[Any],
    ) -> None:
        """Note how things are. New RNGs are expected beside `rngs`, or in these `places`."""
        self._starts, self._saved_flags, self._known = starts, saved_flags, _prefixes(rngs)
        self._own_rngs, self._global_rngs = pickle.dumps(rngs), Generators().get()
        owners = *(_variables(starts, path[:-1]) for path in self._known), *places
        self._copies = {id(each): (each, dict(each)) for each in owners if isinstance(each, dict)}
        self._changed: set[Path] = set()
        self._kept: set[Path] = set()
        self._taken_back: dict[Path, Any] = {}

    def has_caught_up(self, rngs: Iterable[Path]) -> bool:
        """Whether the attempt that has left these RNGs did no setup that is to be kept."""
        flags = flags_beside(self._starts, rngs)
        watched = flags.keys() | (_prefixes(rngs).keys() - self._known.keys())
        changed = {path for path in watched if not _is_same(self._now(path), self._before(path))}
        self._changed = {path for path in changed if changed.isdisjoint(_prefixes([path[:-1]]))}
        as_saved = {path for path, flag in flags.items() if flag == self._saved_flags.get(path)}
        missed = {path: value for path, value in self._taken_back.items() if path not in changed}
        self._assign(missed)
        setup = (self._changed & as_saved | missed.keys()) - self._kept
        self._kept |= setup
        return not setup

    def take_back(self) -> dict[Path, Any]:
        """Undo the last attempt. Returns the states that the dataset's own RNGs are to get."""
        self._taken_back = {path: self._now(path) for path in self._changed - self._kept}
        self._assign({path: self._before(path) for path in self._taken_back})
        Generators().set(self._global_rngs)
        return pickle.loads(self._own_rngs)

    def _now(self, path: Path) -> Any:
        return _variables(self._starts, path[:-1]).get(path[-1], _UNSET)

    def _before(self, path: Path) -> Any:
        _, copy = self._copies.get(id(_variables(self._starts, path[:-1])), (None, {}))
        return copy.get(path[-1], _UNSET)

    def _assign(self, values: Mapping[Path, Any]) -> None:
        for path, value in values.items():
            (variables := _variables(self._starts, path[:-1]))[path[-1]] = value
            if value is _UNSET:
                del variables[path[-1]]


def _prefixes(paths: Iterable[Path]) -> dict[Path, None]:
    """These paths, and those of the variables on the way to them, in order."""
    return {path[:length]: None for path in paths for length in range(2, len(path) + 1)}


def _variables(starts: dict[str, Any], path: Path) -> dict[Any, Any]:
    with suppress(LookupError, AttributeError, ValueError):
        owner = attributes.look_up(starts, path)
        variables = owner if isinstance(owner, dict) else owner.__dict__
        if isinstance(variables, dict) and len(variables) <= _MOST_VARIABLES:
            return variables
    return {}


def _is_flag(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= 4 and all(isinstance(part, _NUMBERS) for part in value)
    return isinstance(value, _NUMBERS)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (_is_flag(one) and _is_flag(other) and repr(one) == repr(other))


def _portable(flag: Any, process: int) -> Any:
    """A dataset that sets itself up once for each process notes which one it is in."""
    if type(flag) is tuple:
        return tuple(_portable(part, process) for part in flag)
    return "this process" if flag == process else str(flag)
