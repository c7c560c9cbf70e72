"""`prefetch tune`: workers, then `prefetch_factor`, then `depth`, within a time budget."""

from argparse import Namespace
from time import perf_counter
from typing import NamedTuple

import torch

from prefetch.cli import display, machine
from prefetch.cli.errors import BadInput
from prefetch.cli.machine import Document
from prefetch.cli.measure import timing, workload
from prefetch.cli.measure.timing import OutOfTime
from prefetch.cli.measure.workload import Workload
from prefetch.source import traits

VERSION = 1
WORTH_IT = 0.03  # the least gain for which more processes or memory are spent
OTHER_TRIALS = 7  # the start, two factors, two depths, and two to confirm the winner


class Settings(NamedTuple):
    workers: int
    prefetch_factor: int | None
    depth: int


class Search:
    def __init__(self, work: Workload, deadline: float, announce: display.Announce) -> None:
        self.work = work
        factor = getattr(work.source.loader, "prefetch_factor", None)
        self.start = Settings(work.source.workers, factor, 2)
        self.rates: dict[Settings, float] = {}
        self._deadline, self._announce = deadline, announce
        self._budget = deadline - perf_counter()

    @property
    def best(self) -> Settings:
        """The starting point, unless something is clearly faster; then the cheapest of those."""
        enough = max(self.rates.values()) / (1 + WORTH_IT)
        good = [settings for settings, rate in self.rates.items() if rate >= enough]
        return self.start if self.start in good else min(good)

    def run(self) -> bool:
        """Whether the budget sufficed."""
        counts = self._worker_counts()
        # Half of each trial's share is left for starting and warming up.
        seconds = self._budget / (len(counts) + OTHER_TRIALS) / 2
        try:
            self._try(self.start, seconds)
            factor = self.start.prefetch_factor or 2
            for count in counts:
                self._try(Settings(count, factor if count else None, 2), seconds)
            for factor in (2, 4, 8) if (best := self.best).workers else ():
                self._try(best._replace(prefetch_factor=factor), seconds)
            best = self.best
            for depth in (1, 4):
                self._try(best._replace(depth=depth), seconds)
            self._confirm(seconds)
        except OutOfTime:
            return False
        return True

    def _confirm(self, seconds: float) -> None:
        """The fastest of many trials may only have been lucky, so it has to win once more."""
        repeated: set[Settings] = set()
        while (best := self.best) != self.start and best not in repeated:
            settings, keep = (best, min) if self.start in repeated else (self.start, max)
            self.rates[settings] = keep(self.rates[settings], self._rate(settings, seconds))
            repeated.add(settings)

    def _worker_counts(self) -> list[int]:
        loader, cores = self.work.source.loader, machine.cores()
        # An iterable dataset that was not written for workers would repeat its data in each.
        if loader is None or not (traits.is_indexed(loader) or loader.num_workers):
            return []
        counts = {cores, cores * 3 // 4, cores // 2, cores // 4, cores // 8}
        # Fewer than two workers are slow to try, and only a small machine does best with them.
        least = 0 if cores <= 4 else 2
        return sorted((n for n in counts if n >= least and n != loader.num_workers), reverse=True)

    def _try(self, settings: Settings, seconds: float) -> None:
        if settings not in self.rates:
            self.rates[settings] = self._rate(settings, seconds)

    def _rate(self, settings: Settings, seconds: float) -> float:
        left = self._deadline - perf_counter()
        if left < seconds:
            raise OutOfTime
        work, (workers, factor, depth) = self.work, settings
        self._announce(
            f"{workers} workers, prefetch_factor {factor}, depth {depth}", 1 - left / self._budget
        )
        loader = work.source.open(num_workers=workers, prefetch_factor=factor)
        with (
            work.source.blamed(),
            timing.room_for_workers(work.device, workers),
            timing.running(work.prefetched(loader, depth=depth)) as batches,
        ):
            speed = timing.time_loop(
                batches,
                work.step,
                work.device,
                seconds=seconds,
                workers=workers,
                warm_up=timing.warm_up_batches(workers, factor or 0) + depth,
                deadline=self._deadline,
            )
        return speed.batches_per_second * (work.batch_size or 1)


def run(options: Namespace) -> Document:
    with display.progress() as announce:
        announce("preparing the data and the model", 0)
        work = Workload(options)
        search = Search(work, perf_counter() + options.budget, announce)
        with timing.short_collections():
            is_complete = search.run()
    if not search.rates:
        raise BadInput(f"--budget {options.budget:g} is too short for one trial. Raise it.")
    return machine.header("prefetch-tune", VERSION, work.device) | {
        "workload": work.as_dict(),
        "budget": options.budget,
        "complete": is_complete,
        "trials": [settings._asdict() | {"rate": rate} for settings, rate in search.rates.items()],
        "best": search.best._asdict() | {"rate": search.rates[search.best]},
        "lines": _lines(work, search.best),
    }


def _lines(work: Workload, best: Settings) -> list[str]:
    lines, loader = [], work.source.loader
    threads = timing.threads_beside(best.workers)
    if work.device.type == "cpu" and threads < torch.get_num_threads():
        lines.append(f"torch.set_num_threads({threads})  # leaves cores to the workers")
    if loader is not None:
        settings = {
            "batch_size": loader.batch_size,
            "num_workers": best.workers,
            "prefetch_factor": best.prefetch_factor,
        }
        given = ", ".join(f"{name}={n}" for name, n in settings.items() if n is not None)
        lines += ["# Keep your other arguments.", f"loader = DataLoader(dataset, {given})"]
    options = "".join(f", {name}={value}" for name, value in work.options.items() if value)
    device = repr(work.device.type)
    return [*lines, f"loader = PrefetchLoader(loader, {device}, depth={best.depth}{options})"]


def show(document: Document) -> None:
    trials = document["trials"]
    display.say(f"prefetch tune on {machine.label(document)}", "bold")
    display.say(workload.label(document["workload"]))
    display.say()
    rows = [
        [
            *("-" if trial[name] is None else str(trial[name]) for name in Settings._fields),
            f"{trial['rate']:,.0f}",
            f"{trial['rate'] / trials[0]['rate']:.2f}x",
            "chosen" if trial == document["best"] else "",
        ]
        for trial in trials
    ]
    headings = [*Settings._fields, f"{document['workload']['unit']}/s", "ratio", ""]
    display.table(headings, rows, numbers=range(5))
    display.say()
    display.say(f"The first row is the starting point. Gains under {WORTH_IT:.0%} are ignored.")
    if not document["complete"]:
        display.say("The budget ran out before the search was complete.", "yellow")
    display.say()
    for line in document["lines"]:
        display.say(line, "bold")


def exit_status(document: Document) -> int:
    return 0
