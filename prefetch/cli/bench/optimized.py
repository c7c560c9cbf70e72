"""The rows of `optimize`: the plain loader with the one line added, without and with a cache."""

import math
from time import perf_counter
from typing import Any

from prefetch import PrefetchLoader, Stats
from prefetch.cli.bench.by_hand import ByHand
from prefetch.cli.bench.setup import Setup, Unavailable
from prefetch.cli.data.sources import Batches, epochs_then_close
from prefetch.cli.errors import anonymous
from prefetch.cli.machine import Document
from prefetch.cli.measure.workload import KEPT_BATCHES, Workload

FILL_SECONDS = 6.0  # about what a timed round then replays in 1.5 s


def optimize(hand: ByHand) -> list[Setup]:
    runs = _Runs(hand.work)
    return [Setup("prefetch.optimize(plain loader)", runs.start, details=runs.details)]


def cached(hand: ByHand) -> list[Setup]:
    source = hand.work.source
    if not (source.is_users or source.reads_files):
        raise Unavailable("these images are decoded already")
    runs = _Runs(hand.work, cache=True)
    limit = runs.fill_cache()
    what = "the same with cache=True, from the second epoch on"
    return [Setup(what, runs.start, limit, runs.details)]


class _Runs:
    """Starts a new loader for each round, and keeps the statistics of the last."""

    def __init__(self, work: Workload, **options: Any) -> None:
        self._work, self._options = work, options
        self._stats: Stats | None = None
        self._filler: PrefetchLoader | None = None  # a temporary cache lasts as long as a user
        self._cached_batches: int | None = None  # None: all

    def start(self) -> Batches:
        loader = self._open()
        self._stats = loader.stats
        yield from epochs_then_close(loader)

    def _open(self) -> PrefetchLoader:
        return self._work.optimized(self._work.source.open_plain(), **self._options)

    def fill_cache(self) -> float:
        """Read an epoch, or the start of a long one. Returns how many batches will be hits.

        Every start is seeded alike, so each round reads those same batches first.
        """
        work, source = self._work, self._work.source
        least = KEPT_BATCHES + work.warm_up_batches + 4 * max(source.workers, 1)
        epoch = math.inf  # our own loaders never end
        if source.reads_files:
            epoch = math.ceil(len(source.loader.dataset) / source.loader.batch_size)
        deadline = math.inf
        with self._open() as self._filler:
            stats = self._filler.stats
            for count, _ in enumerate(self._filler, 1):
                deadline = min(deadline, perf_counter() + FILL_SECONDS)  # start-up apart
                if count >= epoch:
                    break
                if count >= least and (perf_counter() > deadline or _is_off(stats)):
                    self._cached_batches = count
                    break
        if _is_off(stats):
            raise Unavailable(stats.paths["cache"].removeprefix("off: "))
        return self._cached_batches or math.inf

    def details(self) -> Document:
        assert self._stats is not None
        stats, cache = self._stats, self._stats.cache
        return {
            "paths": {name: anonymous(state) for name, state in stats.paths.items()},
            "sample_seconds": stats.sample_times,
            "cache": cache
            and {
                "hit_rate": cache.hit_rate,
                "bytes": cache.size,
                "budget_bytes": cache.budget,
                "batches": self._cached_batches,
            },
        }


def _is_off(stats: Stats) -> bool:
    return stats.paths["cache"].startswith("off")
