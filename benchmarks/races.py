"""Races a pipeline under `optimize` against the unchanged script, and makes a table's row of it."""

import os
import statistics
import time
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils.data import DataLoader, Subset

from benchmarks.photos import TOLERANCES, WORKERS, epoch, photo_folder
from benchmarks.pipelines import PIPELINES
from prefetch import optimize
from prefetch.file_versions import SETTLED_NS

ROUNDS = 5
COLUMNS = {
    "optimize": "`optimize`",
    "packed": "Cache of twice the files' bytes",
    "raw": "Cache with room for pixels",
    "no workers": "Without workers",
}


def against_unchanged(race, name, scratch, columns, device="cpu"):
    """Time these columns in one run. With "no workers", the unchanged script has none either."""
    pipeline, workers = PIPELINES[name], 0 if "no workers" in columns else WORKERS
    dataset = pipeline.make(scratch, pipeline.samples // (1 if workers else 2))
    paths = {part for row in dataset.samples for part in row if not isinstance(part, int)}
    time.sleep(max(max(map(os.path.getctime, paths)) + SETTLED_NS / 1e9 - time.time(), 0))
    options = {
        "packed": {"cache": scratch / "packed", "cache_size": 2 * sum(map(os.path.getsize, paths))},
        "raw": {"cache": scratch / "raw", "cache_size": "4GB"},
    }

    def source():
        settings = {"persistent_workers": workers > 0, "pin_memory": device == "cuda"}
        return DataLoader(dataset, pipeline.batch, shuffle=True, num_workers=workers, **settings)

    def wrap(loader, column):
        return optimize(loader, device, fidelity=pipeline.fidelity, **options.get(column, {}))

    with ExitStack() as stack:
        loaders = {column: stack.enter_context(wrap(source(), column)) for column in columns}
        work = {column: partial(epoch, loader, device) for column, loader in loaders.items()}
        race(partial(epoch, source(), device), rounds=ROUNDS, **work)
        figures = "packed" in loaders and loaders["packed"].stats.cache
    few = DataLoader(Subset(dataset, range(pipeline.batch)), pipeline.batch, num_workers=1)
    expected, cells = seeded_batch(few), {}
    for column in columns:
        with wrap(few, column) as ours:
            tolerance = TOLERANCES[pipeline.fidelity]
            torch.testing.assert_close(
                seeded_batch(ours), expected, rtol=0, atol=tolerance, check_device=False
            )
        ratios = sorted(map(float.__truediv__, race.seconds["ours"], race.seconds[column]))
        goals = dict(zip(("at_least", "aim"), pipeline.goals.get(column, ()), strict=False))
        title, median = (
            f"{photo_folder()[1]}, {name}, {column}, {device}",
            statistics.median(ratios),
        )
        race.report(f"{title}: x unchanged", median, **(goals if device == "cpu" else {}))
        race.report(f"{title}: samples/s", len(dataset) / statistics.median(race.seconds[column]))
        cells[COLUMNS[column]] = f"{median:.1f}x ({ratios[0]:.1f}-{ratios[-1]:.1f})"
    race.add_row(pipeline.title, cells)
    if figures and name == "training":
        hit_rate = figures.hits / (figures.hits + figures.misses - len(dataset))
        race.report("Packed cache: hit rate after the first epoch", hit_rate, at_least=0.95)
        growth = figures.size / sum(map(os.path.getsize, paths))
        race.report("Packed cache: size over the files'", growth, at_most=1.5)


def seeded_batch(loader):
    torch.manual_seed(0)
    (batch,) = loader
    return batch
