"""Keeps a dataset's flags current, and notices where a new RNG may have appeared."""

import gc
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.resume import attributes
from prefetch.resume.flags import Flags, Holder, flags_of

MOST_MEMBERS, _MOST_PLACES = 320, 100
_DATA = frozenset({bool, int, float, str, bytes, type(None), np.ndarray, Tensor})  # hold no RNG
_VALUES = (int, float, str, tuple, np.number, Tensor)  # that a flag digests


class FlagWatch:
    """Compares the addresses of what some places hold, which is quick enough for each batch.

    Call `add` for each place, fill `holders`, and then call `start`.
    """

    def __init__(self) -> None:
        self.holders: list[Holder] = []
        self.flags: Flags = {}
        self._places: dict[int, object] = {}
        self._addresses: list[int] = []  # of their members
        self._owners: set[int] = set()  # the holders among those
        self._most_members = 0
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
        members = gc.get_referents(*self._places.values())
        self._addresses, self._kinds = list(map(id, members)), _kinds(members)
        self._owners = {id(holder.place) for holder in self.holders}.intersection(self._addresses)
        self._most_members = len(members) + MOST_MEMBERS
        self.flags, self._summary = flags_of(self.holders), _summary(members)

    def has_changed(self) -> bool:
        return [*map(id, gc.get_referents(*self._places.values()))] != self._addresses

    def is_outdated(self) -> bool:
        """Whether an object has come to or gone from the places. Else `flags` is now current."""
        if not self.has_changed():
            return False
        members = gc.get_referents(*self._places.values())
        self._addresses = list(map(id, members))
        has_grown = len(members) > self._most_members  # as a cache has, which a search leaves out
        if has_grown or not self._owners.issubset(self._addresses):
            return True
        before, self._summary = self._summary, _summary(members)
        if len(before) != len(members) or not all(map(is_, before, self._summary)):
            if _kinds(members) != self._kinds:
                return True
            self.flags = flags_of(self.holders)
        return False


def _kinds(members: list[Any]) -> list[type]:
    return [kind for kind in map(type, members) if kind not in _DATA]


def _summary(members: list[Any]) -> list[Any]:
    """The values that flags digest, kept so that no other gets their address, and else types."""
    return [one if issubclass(type(one), _VALUES) else type(one) for one in members]
