"""Who knows that which work has ended: vector clocks, and a virtual timeline beside them.

Work really runs at the moment it is issued. The clocks say what a GPU would have guaranteed.
"""

import itertools
import time
from typing import NamedTuple

from .state import lock, state


class Mark(NamedTuple):
    """A point in a queue: the last tick of each queue that precedes it, and when it is reached."""

    clock: dict
    time: float


def _join(clock, other):
    return clock | {queue: tick for queue, tick in other.items() if tick > clock.get(queue, 0)}


class Queue:
    """The work of one stream."""

    _ids = itertools.count()

    def __init__(self, index):
        self.id = next(self._ids)
        self.index = index
        self.tail = Mark({}, 0.0)

    def __repr__(self):
        return f"stream {self.id} of sim:{self.index}"

    def push(self, ms=0.0):
        """Queue one piece of work, and return the mark of its end."""
        with lock:
            start = max(time.perf_counter(), self.tail.time, host.time)
            tick = self.tail.clock.get(self, 0) + 1
            self.tail = Mark(self.tail.clock | {self: tick}, start + ms / 1000)
            host.busy.add(self)
            return self.tail

    def wait(self, mark):
        with lock:
            self.tail = Mark(_join(self.tail.clock, mark.clock), max(self.tail.time, mark.time))
            host.busy.add(self)

    def follows(self, queue, tick):
        """Whether work that is issued here now must run after that tick of that queue."""
        return max(self.tail.clock.get(queue, 0), host.clock.get(queue, 0)) >= tick


class Host:
    """What the host has learnt by waiting. All its threads count as one."""

    def __init__(self):
        self.clock = {}
        self.time = 0.0
        self.busy = set()  # the queues that got work since the last `drain`
        self.transfers = []  # asynchronous copies that may still be using host memory

    def knows(self, mark):
        return all(self.clock.get(queue, 0) >= tick for queue, tick in mark.clock.items())

    def has_ended(self, mark):
        """What a poll of `mark` would answer."""
        if state.real_time:
            return self.knows(mark) or time.perf_counter() >= mark.time
        return self.knows(mark) or state.eager

    def query(self, mark):
        ended = self.has_ended(mark)
        if ended and not self.knows(mark):
            self.learn(mark)
        return ended

    def synchronize(self, name, mark):
        state.syncs.append(name)
        if self.knows(mark):  # perhaps from before a `drain`, on a timeline that is over
            return
        if state.real_time:
            time.sleep(max(0.0, mark.time - time.perf_counter()))
        self.learn(mark)

    def learn(self, mark):
        with lock:
            for queue, tick in mark.clock.items():
                self.clock[queue] = max(tick, self.clock.get(queue, 0))
            self.time = max(self.time, mark.time)
            for transfer in list(self.transfers):
                if self.knows(transfer.mark):
                    transfer.finish()

    def end_of(self, index):
        """The mark after everything that is queued on one device."""
        end = Mark({}, 0.0)
        for queue in list(self.busy):
            if queue.index == index:
                end = Mark(_join(end.clock, queue.tail.clock), max(end.time, queue.tail.time))
        return end

    def drain(self):
        """End all work at once, off the record, and start the timeline afresh."""
        with lock:
            while self.busy:
                queue = self.busy.pop()
                self.learn(queue.tail)
                queue.tail = Mark({queue: queue.tail.clock.get(queue, 0)}, 0.0)
            self.time = 0.0


host = Host()
