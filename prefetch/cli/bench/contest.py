"""Running the rows against one another: a round to check and warm up, then the timed ones."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from prefetch.cli.bench.by_hand import ByHand
from prefetch.cli.bench.reference import Reference, WrongOutput
from prefetch.cli.bench.setup import Row, Setup, Unavailable
from prefetch.cli.data.sources import Batches
from prefetch.cli.display import Announce
from prefetch.cli.errors import BadInput, anonymous, describe, releasing_workers
from prefetch.cli.measure.timing import (
    Timing,
    running,
    short_collections,
    time_loop,
    warm_up_batches,
)
from prefetch.cli.measure.usage import PeakMemory
from prefetch.cli.measure.workload import Workload


@dataclass
class Attempt:
    setup: Setup | None = None
    memory: tuple[int | None, int | None] = (None, None)  # host, device
    timings: list[Timing] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return statistics.median([timing.batches_per_second for timing in self.timings] or [0])


@dataclass
class Entry:
    name: str
    status: str = "measured"  # or "unavailable", "wrong" or "failed", with a reason
    reason: str | None = None
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def best(self) -> Attempt:
        """By all rounds, since one noisy trial could saddle a rival with its slower setup."""
        return max(self.attempts, key=lambda attempt: attempt.speed, default=Attempt())

    @contextmanager
    def on_its_own(self) -> Iterator[None]:
        """A row that cannot go on is listed with the reason, and does not stop the others."""
        try:
            with releasing_workers():
                yield
        except BadInput:
            raise
        except Exception as error:
            known = {Unavailable: "unavailable", WrongOutput: "wrong"}
            self.status = known.get(type(error), "failed")
            self.reason = anonymous(describe(error) if self.status == "failed" else str(error))
            self.attempts = []


class Contest:
    def __init__(self, work: Workload, rows: dict[str, Row], seconds: float) -> None:
        self.entries = {name: Entry(name) for name in rows}
        self.reference = Reference(work)
        self.rounds = 0  # that every row has finished
        self._work, self._rows, self._seconds = work, rows, seconds

    def run(self, rounds: int, announce: Announce) -> None:
        hand, entries = ByHand(self._work), list(self.entries.values())
        setups = {}
        for entry in entries:
            announce(f"preparing {entry.name}", 0)
            with entry.on_its_own():
                setups[entry.name] = self._rows[entry.name](hand)
        with short_collections():
            for number in range(rounds + 1):
                able = [entry for entry in entries if entry.reason is None]
                # Each round starts with another row, so that a drifting machine favours none.
                first = number % max(len(able), 1)
                for place, entry in enumerate(able[first:] + able[:first]):
                    what = f"round {number} of {rounds}" if number else "checking and warming up"
                    announce(f"{what}: {entry.name}", (number + place / len(able)) / (rounds + 1))
                    with entry.on_its_own():
                        if number:
                            self._time_each(entry)
                        else:
                            entry.attempts = [self._try_out(entry, s) for s in setups[entry.name]]
                self.rounds = number

    def _try_out(self, entry: Entry, setup: Setup) -> Attempt:
        """Check the output, and measure the memory."""
        memory = PeakMemory(self._work.device)
        with running(setup.start()) as batches:
            if entry.name != "ceiling":
                self.reference.check(batches)
            memory.restart()
            self._time(entry, setup, batches, self._seconds / 4, memory.sample_if_due)
            memory.sample()
        return Attempt(setup, (memory.host_bytes, memory.device_bytes))

    def _time_each(self, entry: Entry) -> None:
        for attempt in entry.attempts:
            assert attempt.setup is not None
            with running(attempt.setup.start()) as batches:
                attempt.timings.append(self._time(entry, attempt.setup, batches, self._seconds))

    def _time(
        self,
        entry: Entry,
        setup: Setup,
        batches: Batches,
        seconds: float,
        after_step: Callable[[], None] = lambda: None,
    ) -> Timing:
        work = self._work

        def step(batch: Any) -> None:
            work.step(batch)
            after_step()

        is_alone = entry.name == "ceiling"
        return time_loop(
            batches,
            step,
            work.device,
            seconds=seconds,
            workers=0 if is_alone else work.source.workers,
            warm_up=warm_up_batches(0) if is_alone else work.warm_up_batches,
            limit=setup.limit,
        )
