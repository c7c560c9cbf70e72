"""`prefetch tune`: search for a loader's best settings, and print them as lines to paste."""

from argparse import Namespace
from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

import torch
from rich.text import Text

from prefetch import PrefetchLoader
from prefetch.cli import display, timing
from prefetch.cli.display import Announce, Block, Document
from prefetch.cli.errors import BadInput
from prefetch.cli.sources import epochs
from prefetch.cli.workload import Workload, workload_label
from prefetch.limits import cores
from prefetch.source import traits
from prefetch.source.prospects import could_help
from prefetch.stats.report import sample_breakdown

VERSION = 1
MIN_GAIN = 0.03  # the least gain for which more processes or memory are spent
OTHER_TRIALS = 7  # the start, two factors, two depths, and two to confirm the winner


def run(options: Namespace, announce: Announce) -> Document:
    work = Workload(options, announce)
    search = Search(work, options.budget, announce)
    is_complete = search.run()
    if not search.rates:
        raise BadInput(f"--budget {options.budget:g} is too short for one trial. Raise it.")
    best = search.best
    return display.header("prefetch-tune", VERSION, work.device) | {
        "workload": work.as_dict(),
        "budget": options.budget,
        "complete": is_complete,
        "optimize": search.optimizes,
        "trials": [settings._asdict() | {"rate": rate} for settings, rate in search.rates.items()],
        "best": best._asdict() | {"rate": search.rates[best]},
        "sample_seconds": search.sample_times,
        "lines": _lines_to_paste(work, best, search.optimizes),
    }


class OutOfTime(BaseException):
    """The deadline has passed. It is no `Exception`, so that it is not blamed on the loader."""


class Settings(NamedTuple):
    workers: int
    prefetch_factor: int | None
    depth: int


class Search:
    """Varies the workers, then `prefetch_factor`, then `depth`, until a deadline."""

    def __init__(self, work: Workload, budget: float, announce: Announce) -> None:
        self.work, source = work, work.source
        self.start = Settings(source.workers, source.prefetch_factor, 2)
        self.rates: dict[Settings, float] = {}
        self.optimizes = source.reads_files or (source.is_users and could_help(source.open()))
        self.sample_times: dict[str, float] = {}
        self._budget, self._deadline, self._announce = budget, perf_counter() + budget, announce

    @property
    def best(self) -> Settings:
        """The starting point, unless something is clearly faster; then the cheapest of those."""
        enough = max(self.rates.values()) / (1 + MIN_GAIN)
        good = [settings for settings, rate in self.rates.items() if rate >= enough]
        return self.start if self.start in good else min(good)

    def run(self) -> bool:
        """Run the trials. Return whether all ended before the deadline."""
        counts = self._worker_counts()
        # Half of each trial's share is left for starting and warming up.
        seconds = self._budget / (len(counts) + OTHER_TRIALS) / 2
        try:
            self._try(self.start, seconds)
            factor = self.start.prefetch_factor or 2
            for count in counts:
                self._try(Settings(count, factor if count else None, 2), seconds)
            best = self.best
            for factor in (2, 4, 8) if best.workers and self.work.source.loader is not None else ():
                self._try(best._replace(prefetch_factor=factor), seconds)
            best = self.best
            for depth in (1, 4):
                self._try(best._replace(depth=depth), seconds)
            self._confirm(seconds)
        except OutOfTime:
            return False
        return True

    def _confirm(self, seconds: float) -> None:
        """Time the winner and the start again, as the fastest of many trials may be a fluke."""
        repeated: set[Settings] = set()
        while (best := self.best) != self.start and best not in repeated:
            settings, keep = (best, min) if self.start in repeated else (self.start, max)
            self.rates[settings] = keep(self.rates[settings], self._rate(settings, seconds))
            repeated.add(settings)

    def _worker_counts(self) -> list[int]:
        loader, most = self.work.source.loader, cores()
        # An iterable dataset that was not written for workers would repeat its data in each.
        if loader is None or not (traits.is_indexed(loader) or loader.num_workers):
            return []
        counts = {most, most * 3 // 4, most // 2, most // 4, most // 8}
        # Fewer than two workers are slow to try, and only a small machine does best with them.
        least = 0 if most <= 4 else 2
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
        loader = self._open(settings)
        warm_up = timing.warm_up_batches(workers, factor) + depth
        with (
            work.source.errors_as_bad_input(),
            timing.room_for_workers(work.device, workers),
            timing.running(epochs(loader)) as batches,
        ):
            speed = timing.time_loop(batches, self._step, work.device, seconds, workers, warm_up)
        self.sample_times = loader.stats.sample_times
        return speed.batches_per_second * (work.batch_size or 1)

    def _step(self, batch: object) -> None:
        self.work.step(batch)
        if perf_counter() > self._deadline:
            raise OutOfTime

    def _open(self, settings: Settings) -> PrefetchLoader:
        work, (workers, factor, depth) = self.work, settings
        changes = {"num_workers": workers, "prefetch_factor": factor}
        if self.optimizes:
            return work.optimized(work.source.open_plain(**changes), depth=depth)
        return work.prefetched(work.source.open(**changes), depth=depth)


def _lines_to_paste(work: Workload, best: Settings, optimizes: bool) -> list[str]:
    """Code that applies the settings to the user's `loader`, and leaves its data as it is.

    So it omits the trials' normalization, dtype and layout. It makes no new DataLoader, which would
    lose the sampler and `collate_fn`. It names no device, so that the script still picks the best.
    """
    lines, loader = [], work.source.loader
    threads = timing.threads_beside(best.workers)
    if work.device.type == "cpu" and threads < torch.get_num_threads():
        lines.append(f"torch.set_num_threads({threads})  # on the CPU, leaves cores to the workers")
    if loader is not None:
        lines.append(f"loader.num_workers = {best.workers}")
        lines.append(f"loader.prefetch_factor = {best.prefetch_factor}")
        if loader.timeout and not best.workers:
            lines.append("loader.timeout = 0  # only workers can time out")
    wrapper = "prefetch.optimize" if optimizes else "PrefetchLoader"
    return [*lines, f"loader = {wrapper}(loader, depth={best.depth})"]


def render(document: Document) -> Iterator[Block]:
    trials = document["trials"]
    yield Text(_headline(document), "bold")
    rows = [
        [
            *("-" if trial[name] is None else str(trial[name]) for name in Settings._fields),
            f"{trial['rate']:,.0f}",
            f"{trial['rate'] / trials[0]['rate']:.2f}x",
            "chosen" if trial == document["best"] else "start" if trial is trials[0] else "",
        ]
        for trial in trials
    ]
    headings = [*Settings._fields, f"{document['workload']['unit']}/s", "of the start", ""]
    yield display.table(headings, rows, numbers=range(5))
    if times := document.get("sample_seconds"):
        yield f"Under optimize, {sample_breakdown(times)}."
    setting = f"{workload_label(document['workload'])}, on {display.hardware_label(document)}"
    yield Text(f"Started from {setting}. Gains under {MIN_GAIN:.0%} are ignored.", "dim")
    if not document["complete"]:
        yield Text("The budget ran out before the search was complete.", "yellow")
    yield display.unwrapped("\n".join(document["lines"]), "bold")


def _headline(document: Document) -> str:
    start, best = document["trials"][0], document["best"]
    wrapper = "optimize" if document.get("optimize") else "PrefetchLoader"
    speed = f"{best['rate']:,.0f} {document['workload']['unit']} a second under {wrapper}"
    if best == start:
        return f"No settings that were tried beat those at the start: {speed}."
    return f"The settings below give {speed}, {best['rate'] / start['rate']:.2f}x the start's."
