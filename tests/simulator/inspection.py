"""The tests' view of the device. The package's docstring describes it."""

import contextlib

from . import generators, memory, pinned
from .order import host
from .state import State, lock, state
from .streams import current, index_of


def _shared(name):
    return property(lambda _: getattr(state, name), lambda _, value: setattr(state, name, value))


class Simulator:
    __slots__ = ()  # a misspelt switch is an error

    eager = _shared("eager")
    real_time = _shared("real_time")
    copy_ms = _shared("copy_ms")
    fail_registration = _shared("fail_registration")
    pluggable = _shared("pluggable")

    copies = _shared("copies")
    syncs = _shared("syncs")
    calls = _shared("calls")
    passive_calls = _shared("passive_calls")
    touched = _shared("touched")
    pinned_peak = _shared("pinned_peak")
    pinned_allocations = _shared("pinned_allocations")

    @property
    def races(self):
        with lock:
            for transfer in list(host.transfers):
                transfer.check()
        return state.races

    @property
    def threads(self):
        return {call.thread for call in state.calls}

    @property
    def pinned_bytes(self):
        return sum(pinned.counted.values())

    @property
    def registered(self):
        return dict(pinned.registered)

    def allocated(self, device=0):
        return memory.allocators[index_of(device)].allocated

    def peak(self, device=0):
        return memory.allocators[index_of(device)].peak

    def reserved(self, device=0):
        return memory.allocators[index_of(device)].reserved

    def host_waited_for(self, work):
        return host.knows(work.mark)

    def is_ordered_after(self, stream, work):
        return all(stream.queue.follows(*point) for point in work.mark.clock.items())

    def clear_logs(self):
        for log in (state.copies, state.syncs, state.calls, state.passive_calls):
            log.clear()

    @contextlib.contextmanager
    def expect_race(self, match=""):
        start = len(self.races)
        yield
        host.drain()  # so that nothing races with the faulty program's remains
        seen = state.races[start:]
        del state.races[start:]
        assert any(match in race for race in seen), f"expected a race {match!r}, but saw {seen}"

    def reset(self):
        host.drain()
        races = list(dict.fromkeys(state.races))
        vars(state).update(vars(State()))
        current.__init__()
        memory.reset()
        pinned.counted.clear()
        pinned.registered.clear()
        generators.manual_seed_all(0)
        assert not races, "races on the simulated device:\n" + "\n".join(races[:10])
