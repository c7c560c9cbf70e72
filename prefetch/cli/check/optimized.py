"""Checks that `optimize` and its cache give the plain loader's batches, bit for bit."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, StackDataset

from prefetch import Stats, optimize
from prefetch.cli.check import values
from prefetch.cli.check.outcome import Failed, Skipped
from prefetch.cli.data import photos
from prefetch.cli.data.datasets import Folder
from prefetch.cli.data.sources import Source
from prefetch.vision.lookup import Lookup
from prefetch.vision.run import kernels

SIZE, BATCH_SIZE, BATCHES = 112, 4, 2
# A result may be cached only once it has come up again, so the third reading can differ.
READINGS = ("as the cache fills", "from the cache", "from the cache again")


def image_kernels() -> str:
    """Also waits for the compiler, so that the later checks test the kernels."""
    names: dict[str, list[str]] = {}
    for kind, reason in kernels.wait().items():
        names.setdefault(reason, []).append(kind if isinstance(kind, str) else kind.__name__)
    if names:
        unused = "; ".join(f"{', '.join(kinds)}: {reason}" for reason, kinds in names.items())
        raise Skipped(f"not in use: {unused}")
    return "each is compiled, and passes its probe"


def table_lookup(device: torch.device) -> str:
    random, paths = torch.Generator().manual_seed(0), set()
    for shape, source, target, dtype in values.cases():
        raw = torch.randint(256, shape, dtype=torch.uint8, generator=random)
        table = torch.randn(3, 256, generator=random).to(dtype)
        wanted = table[torch.arange(3).view(3, 1, 1), raw.long()]
        lookup, pixels = Lookup(), raw.contiguous(memory_format=source).to(device)
        for _ in range(2):  # The second call replays the first one's launch.
            result = lookup(pixels, table, channels_last=target == torch.channels_last)
            if not (result.is_contiguous(memory_format=target) and result.cpu().equal(wanted)):
                raise Failed(
                    f"wrong for {shape} from {source} to {dtype} in {target}: {lookup.path}"
                )
        paths.add(str(lookup.path))
    return f"{len(values.cases())} cases are equal, by {' and '.join(sorted(paths))}"


def own_recipes(device: torch.device, paths: dict[str, str]) -> str:
    """Also adds the states of the paths that only `optimize` has."""
    with _own_sources() as sources:
        for source in sources:
            found, stats = _optimized(device, source, BATCHES)
            paths.update({name: stats.paths[name] for name in ("decode", "resize", "kernels")})
            values.require_equal(found, source.first(BATCHES), source, BATCHES, source.name)
    return "every recipe gives the plain loader's batches, with and without workers"


def own_recipes_cached(device: torch.device, paths: dict[str, str]) -> str:
    with _own_sources() as sources:
        for source in sources:
            stats = _compare_cached(device, source, source.first(BATCHES), BATCHES)
            paths["cache"] = stats.paths["cache"]
    return "every recipe gives the plain loader's batches, on a miss and on a hit"


def users_loader(device: torch.device, source: Source | None, wanted: list[Any], count: int) -> str:
    if source is None:
        raise Skipped("name it with --loader")
    found, _ = _optimized(device, source, count)
    values.require_equal(found, wanted, source, count, "under optimize")
    return f"{len(wanted)} batches of {source.name} are equal, optimized and plain"


def users_loader_cached(
    device: torch.device, source: Source | None, wanted: list[Any], count: int
) -> str:
    if source is None:
        raise Skipped("name it with --loader")
    _compare_cached(device, source, wanted, count)
    return f"{len(wanted)} batches of {source.name} are equal, on a miss and on a hit"


@contextmanager
def _own_sources() -> Iterator[list[Source]]:
    """A sample is a dict with one image for each recipe, so that few workers have to start."""
    from prefetch.cli.data.recipes import RECIPES

    with tempfile.TemporaryDirectory() as root:
        parts = {}
        for name in RECIPES:  # With files of its own, each recipe gets to miss the cache.
            folder = photos.assorted_jpegs(Path(root, name), BATCHES * BATCH_SIZE)
            parts[name] = Folder(folder, SIZE, name).normalized()
        make = partial(DataLoader, StackDataset(**parts), BATCH_SIZE, shuffle=True)
        yield [
            Source("without workers", make),
            Source("with a worker", partial(make, num_workers=1)),
        ]


def _optimized(
    device: torch.device, source: Source, count: int, **options: Any
) -> tuple[list[Any], Stats]:
    """The first batches, under the same seed as `source.first`."""
    with optimize(source.open(), device, **options) as loader:
        return list(itertools.islice(loader, count)), loader.stats


def _compare_cached(device: torch.device, source: Source, wanted: list[Any], count: int) -> Stats:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for reading in READINGS:
            how = reading if source.is_users else f"{source.name}, {reading}"
            found, stats = _optimized(device, source, count, cache=folder)
            values.require_equal(found, wanted, source, count, how)
        if stats.cache is None or not stats.cache.hits:
            raise Skipped(f"no image came from the cache, which is {stats.paths['cache']}")
    return stats
