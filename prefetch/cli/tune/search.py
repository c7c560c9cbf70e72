"""The search: workers, then `prefetch_factor`, then `depth`, within a time budget."""

from time import perf_counter
from typing import NamedTuple

from prefetch import PrefetchLoader
from prefetch.cli import display, machine
from prefetch.cli.data.sources import epochs_then_close
from prefetch.cli.measure import timing
from prefetch.cli.measure.timing import OutOfTime
from prefetch.cli.measure.workload import Workload
from prefetch.source import traits
from prefetch.vision import could_help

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
        source = work.source
        self.optimizes = source.reads_files or (source.is_users and could_help(source.open()))
        self.sample_times: dict[str, float] = {}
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
        loader = self._open(settings)
        with (
            work.source.blamed(),
            timing.room_for_workers(work.device, workers),
            timing.running(epochs_then_close(loader)) as batches,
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
        self.sample_times = loader.stats.sample_times
        return speed.batches_per_second * (work.batch_size or 1)

    def _open(self, settings: Settings) -> PrefetchLoader:
        work, (workers, factor, depth) = self.work, settings
        changes = {"num_workers": workers, "prefetch_factor": factor}
        if self.optimizes:
            return work.optimized(work.source.open_plain(**changes), depth=depth)
        return work.prefetched(work.source.open(**changes), depth=depth)
