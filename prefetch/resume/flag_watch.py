"""Keeps a dataset's flags current, and notices where a new RNG may have appeared."""

import gc
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.resume import attributes
from prefetch.resume.flags import Flags, Holder, flags_of

MOST_MEMBERS, _MOST_PLACES = 320, 100
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_VALUES = (int, float, str, tuple, np.number, Tensor)  # that a flag digests


class FlagWatch:
    """Compares the addresses of what some places hold, which is quick enough for each batch.

    Call `add` for each place, fill `holders`, and then call `start`.
    """

    def __init__(self) -> None:
        self.holders: list[Holder] = []
        self.flags: Flags = {}
        self._places: dict[int, object] = {}
        self._added: dict[int, object] = {}  # those places, without the ones within holders
        # Of their members: all addresses, those of the holders, and those of places within these.
        self._addresses: list[int] = []
        self._owners: set[int] = set()
        self._nested: set[int] = set()
        self._kinds: list[type] = []
        self._summary: list[Any] = []

    def add(self, owner: Any, *, is_bounded: bool = True) -> bool:
        """Watch an object or a container, if there is room. Returns whether a change will show."""
        if type(owner) is tuple:
            return True
        if not attributes.is_container(owner):
            owner = getattr(owner, "__dict__", owner)
        is_long = is_bounded and attributes.is_container(owner) and len(owner) > MOST_MEMBERS
        if len(self._places) < _MOST_PLACES and not is_long:
            self._places[id(owner)] = owner
        return id(owner) in self._places

    def start(self) -> None:
        self._added = self._places
        self._read_flags()
        self._owners = {id(holder.place) for holder in self.holders}.intersection(self._addresses)

    def has_changed(self) -> bool:
        return [*map(id, gc.get_referents(*self._places.values()))] != self._addresses

    def is_outdated(self) -> bool:
        """Whether an object has come to or gone from the places. Else `flags` is now current."""
        if not self.has_changed():
            return False
        members = gc.get_referents(*self._places.values())
        addresses = list(map(id, members))
        self._addresses, kinds, summary = addresses, self._kinds, _summary(members)
        if not self._owners.issubset(addresses):
            return True
        is_same = len(summary) == len(self._summary) and all(map(is_, summary, self._summary))
        if not (is_same and self._nested.issubset(addresses)):
            self._read_flags()
        return self._kinds != kinds

    def _read_flags(self) -> None:
        nested: set[int] = set()

        def add_nested(place: Any) -> bool:
            nested.add(id(place))
            return self.add(place)

        self._places = dict(self._added)
        self.flags = flags_of(self.holders, add_nested)
        members = gc.get_referents(*self._places.values())
        self._addresses, self._summary = list(map(id, members)), _summary(members)
        self._nested = nested.intersection(self._addresses)
        self._kinds = [kind for kind in map(type, members) if kind not in _SCALARS]


def _summary(members: list[Any]) -> list[Any]:
    """The values that flags digest, kept so that no other gets their address, and else types."""
    return [one if issubclass(type(one), _VALUES) else type(one) for one in members]
