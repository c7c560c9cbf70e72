"""Reads the RNGs that a dataset or a `collate_fn` keeps itself."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.resume.flag_watch import FlagWatch
from prefetch.resume.flags import Flags
from prefetch.resume.rng_search import MOST_RNGS, RngSearch
from prefetch.source.generators import is_rng

# These are in the saved format.
_ROOTS = "dataset", "collate_fn", "modules"  # at which a path starts
FLAGS = ("dataset",)  # the key of the flags, beside the RNGs' paths


class DatasetRngs:
    """Finds the RNGs of the `dataset` and `collate_fn` that `loader` has.

    A stream's `epoch` counts as one, as it may seed the shuffle.

    Attributes:
        are_too_many: Whether `get` has left some out.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.are_too_many = False
        self._search: RngSearch | None = None

    def get(self, *, is_quick: bool = False) -> tuple[dict[Path, Any], Flags]:
        """The RNGs themselves, and the flags. A quick call reuses the last search if it can."""
        search = self._search
        if not is_quick or search is None or search.watch.is_outdated():
            search = RngSearch(self._starts())
        self._search = search if is_quick else None
        self.are_too_many = len(search.paths) > MOST_RNGS
        return self._read(search.paths[:MOST_RNGS]), search.watch.flags

    def search_anew(self) -> None:
        """Have the next `get` search, as an RNG may be made where the watch had no room."""
        self._search = None

    @property
    def watch(self) -> FlagWatch:
        """That of the last `get`, which was quick."""
        assert self._search is not None
        return self._search.watch

    def _read(self, paths: Iterable[Path]) -> dict[Path, Any]:
        values, starts = {}, self._starts()
        for path in paths:
            with suppress(LookupError, AttributeError, ValueError):
                value = attributes.look_up(starts, path)
                if is_rng(value) or (path[-1] == "epoch" and type(value) is int):
                    values[path] = value
        return values

    def _starts(self) -> dict[str, Any]:
        owners = self._loader.dataset, self._loader.collate_fn, sys.modules
        return dict(zip(_ROOTS, owners, strict=True))


def part_of(snapshot: Mapping[Any, Any]) -> dict[Path, Any]:
    """The entries of a snapshot that are a dataset's."""
    return {key: data for key, data in snapshot.items() if type(key) is tuple and key[0] in _ROOTS}
