"""Gives each child of our fork server the random state that it would get from its own imports.

A library may make a generator at import, as MONAI does. One with a fixed seed must keep its state,
and any other needs a new seed in each child. To tell them apart, a twin of the server imports the
libraries too: the states that it does not arrive at came from entropy.
"""

import gc
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import filterfalse
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypeVar

from prefetch.forking import in_forked_child

Result = TypeVar("Result")


class _Kind(NamedTuple):
    """A class of generators. It is named, since its library may not be imported."""

    module: str
    name: str
    state: Callable[[Any], object]
    reseed: Callable[[Any], object]

    def includes(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get(self.module), self.name, ()))


_KINDS = (
    _Kind("random", "Random", random.Random.getstate, random.Random.seed),
    _Kind("numpy.random", "BitGenerator", lambda rng: rng.state, lambda rng: rng.__init__()),
    _Kind("torch", "Generator", lambda rng: bytes(rng.get_state().numpy()), lambda rng: rng.seed()),
)


def reseed_after(imports: Callable[[], Result]) -> Result:
    """Call `imports`, and have each child reseed the generators that it has seeded from entropy."""
    receiver, sender = Pipe(duplex=False)
    if not (twin := os.fork()):
        try:
            imports()
            sender.send({state for state, _, _ in _generators()})
        finally:
            os._exit(0)
    sender.close()
    result = imports()
    generators = list(_generators())
    with receiver:
        twins_states = receiver.recv()
    os.waitpid(twin, 0)
    server = os.getpid()
    unseeded = [(kind, rng) for state, kind, rng in generators if state not in twins_states]

    def reseed() -> None:
        if os.getppid() == server:  # What a worker forks must keep the worker's seeded state.
            for kind, rng in unseeded:
                kind.reseed(rng)

    in_forked_child(reseed)
    return result


def _generators() -> Iterator[tuple[bytes, _Kind, object]]:
    """Every generator in this process, with its state."""
    objects = found = gc.get_objects()
    # The collector tracks neither torch's generators nor the containers that hold nothing else.
    while found := list(filterfalse(gc.is_tracked, gc.get_referents(*found))):
        objects += found
    classes = set(map(type, objects))
    kinds = {cls: kind for cls in classes for kind in _KINDS if kind.includes(cls)}
    for rng in {id(each): each for each in objects if type(each) in kinds}.values():
        kind = kinds[type(rng)]
        with suppress(NotImplementedError):  # A subclass may have no state to read.
            yield pickle.dumps(kind.state(rng)), kind, rng
