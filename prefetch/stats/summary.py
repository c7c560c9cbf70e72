"""What `loader.stats` shows."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from prefetch.distributed import all_gather_object
from prefetch.stats import report
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.figures import NEGLIGIBLE_WAIT, CacheFigures, Figures
from prefetch.stats.meter import Meter


@dataclass(frozen=True)
class Ranks:
    """The current epoch's figures of every rank, in order."""

    ranks: list[Figures]

    @property
    def straggler(self) -> int | None:
        """The rank that the others wait for, if one stands out."""
        waits, loops = [], []
        for rank in self.ranks:
            # Start-up counts, since the others spend it in their first step's collective.
            wait, batches = rank.startup_seconds + rank.wait_seconds, max(rank.batches, 1)
            waits.append(wait / batches)
            loops.append((wait + rank.step_seconds) / batches)
        # Collectives make all loops equally long, and then only the wait for data differs.
        for times in (loops, waits):
            if max(times) - min(times) > NEGLIGIBLE_WAIT * max(loops):
                return times.index(max(times))
        return None

    def __str__(self) -> str:
        lines = [f"rank {index}: {report.verdict(rank)}" for index, rank in enumerate(self.ranks)]
        straggler = "none" if self.straggler is None else f"rank {self.straggler}"
        return "\n".join([*lines, f"straggler: {straggler}"])


class Stats:
    """The figures of the current epoch as attributes, and those of all epochs in `total`."""

    def __init__(self, paths: FastPaths) -> None:
        self.epoch: int | None = None
        self._paths = paths
        self._meters: list[Meter] = []  # the newest epoch's, and those of iterators still alive
        self._earlier: Counter[str] = Counter()

    def begin(self, epoch: int, meter: Meter) -> None:
        for closed in [meter for meter in self._meters if meter.is_closed]:
            self._earlier.update(closed.totals())
            self._meters.remove(closed)
        self._meters.append(meter)
        self.epoch = epoch

    @property
    def current(self) -> Figures:
        totals: dict[str, Any] = self._meters[-1].totals() if self._meters else {}
        return Figures(**totals)

    @property
    def total(self) -> Figures:
        totals = self._earlier.copy()
        for meter in self._meters:
            totals.update(meter.totals())
        return Figures(**totals)

    @property
    def paths(self) -> dict[str, str]:
        """For each fast path "on", or "off: " and the reason."""
        return self._paths.as_dict()

    @property
    def sample_times(self) -> dict[str, float]:
        """Under `optimize`, a sample's mean seconds in reading, decoding, each step and so on."""
        return self._paths.extension.sample_times()

    @property
    def costliest_functions(self) -> dict[str, float]:
        """Under `optimize`, three functions with their shares of `sample_times["dataset"]`."""
        return self._paths.extension.costliest_functions()

    @property
    def cache(self) -> CacheFigures | None:
        """The hits, size and budget of `optimize`'s cache, or None without one."""
        return self._paths.cache_figures()

    @property
    def unreadable_files(self) -> list[str]:
        """The files that `skip_unreadable` has skipped so far."""
        return self._paths.extension.unreadable_files()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Figures, name):
            raise AttributeError(f"'Stats' object has no attribute '{name}'")
        return getattr(self.current, name)

    def as_dict(self) -> dict[str, Any]:
        """Flat, for loggers: the current epoch's figures, and the totals with `total_` in front."""
        totals = {f"total_{name}": value for name, value in self.total.as_dict().items()}
        return {"epoch": self.epoch} | self.current.as_dict() | totals

    def gather(self) -> Ranks:
        """The figures of all ranks. Every rank must call this."""
        return Ranks(all_gather_object(self.current))

    def __str__(self) -> str:
        return report.describe(self.epoch, self.current, self._paths)

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        figures = {
            "epoch": self.epoch,
            "current": asdict(self.current),
            "total": asdict(self.total),
            "paths": self.paths,
            "sample_times": self.sample_times,
            "costliest_functions": self.costliest_functions,
            "cache": self.cache and asdict(self.cache),
            "unreadable_files": self.unreadable_files,
            "text": str(self),
        }
        return restore_stats, (figures,)


def restore_stats(figures: dict[str, Any]) -> Stats:
    """Statistics from their plain figures. Pickles name this function, so it must stay here."""
    return _SavedStats(figures)


class _SavedStats(Stats):
    """Unpickled statistics, which no longer change."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self.epoch, self._figures = figures["epoch"], figures

    @property
    def current(self) -> Figures:
        return Figures(**self._figures["current"])

    @property
    def total(self) -> Figures:
        return Figures(**self._figures["total"])

    @property
    def paths(self) -> dict[str, str]:
        return dict(self._figures["paths"])

    @property
    def sample_times(self) -> dict[str, float]:
        return dict(self._figures["sample_times"])

    @property
    def costliest_functions(self) -> dict[str, float]:
        return dict(self._figures.get("costliest_functions", {}))

    @property
    def cache(self) -> CacheFigures | None:
        return self._figures["cache"] and CacheFigures(**self._figures["cache"])

    @property
    def unreadable_files(self) -> list[str]:
        return list(self._figures.get("unreadable_files", ()))

    def __str__(self) -> str:
        return str(self._figures["text"])
