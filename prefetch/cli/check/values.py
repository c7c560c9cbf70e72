"""Checks that PrefetchLoader, `optimize` and the cache give batches with the right values."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, StackDataset

from prefetch import Normalize, PrefetchLoader, Stats, optimize
from prefetch.cli import datasets
from prefetch.cli.datasets import MEAN, STD
from prefetch.cli.errors import Skipped, WrongResult
from prefetch.cli.recipes import RECIPES
from prefetch.cli.sources import DataSource, difference
from prefetch.cli.workload import normalized_in_float64
from prefetch.vision import kernels
from prefetch.vision.lookup import Lookup

SHAPES = ((4, 3, 224, 224), (3, 3, 37, 53))
SIZE, BATCH_SIZE, BATCHES = 112, 4, 2
# A result may be cached only once it has come up again, so the third reading can differ.
READINGS = ("as the cache fills", "from the cache", "from the cache again")


def loader_with_workers(device: torch.device, paths: dict[str, str]) -> str:
    """Check a DataLoader's order and values, and add the states of its fast paths to `paths`."""
    source = DataLoader(datasets.Decoded(size=64, count=48), batch_size=8, num_workers=1)
    with PrefetchLoader(source, device, mean=MEAN, std=STD) as loader:
        batches = list(loader)
        paths.update(loader.stats.paths)
    wanted = list(DataLoader(source.dataset, batch_size=8))
    if len(batches) != len(wanted):
        raise WrongResult(f"{len(batches)} batches arrived, not {len(wanted)}")
    for number, ((images, labels), (raw, raw_labels)) in enumerate(
        zip(batches, wanted, strict=True)
    ):
        if not (_error(images, raw) <= 1 and labels.cpu().equal(raw_labels)):
            raise WrongResult(f"batch {number} is wrong")
    return f"{len(batches)} batches arrived in order, normalized"


def _cases() -> list[tuple[tuple[int, ...], torch.memory_format, torch.memory_format, torch.dtype]]:
    """Each shape, from each layout to each, in each dtype."""
    layouts = (torch.contiguous_format, torch.channels_last)
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    return list(itertools.product(SHAPES, layouts, layouts, dtypes))


def normalization(device: torch.device) -> str:
    random, paths = torch.Generator().manual_seed(0), set()
    for shape, source, target, dtype in _cases():
        raw = torch.randint(256, shape, dtype=torch.uint8, generator=random)
        normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=target == torch.channels_last)
        result = normalize(raw.contiguous(memory_format=source).to(device))
        case = f"{shape} from {source} to {dtype} in {target}, by {normalize.path}"
        if result.dtype != dtype or not result.is_contiguous(memory_format=target):
            raise WrongResult(f"wrong dtype or layout for {case}")
        if not (error := _error(result, raw)) <= 1:
            raise WrongResult(f"{error:.3g} times the error of rounding for {case}")
        paths.add(str(normalize.path))
    return f"{len(_cases())} cases match float64 to rounding, by {' and '.join(sorted(paths))}"


def _error(result: torch.Tensor, raw: torch.Tensor) -> float:
    """The largest error, where 1 is what float32 arithmetic and one rounding may cause."""
    exact = normalized_in_float64(raw)
    allowed = exact.abs() * torch.finfo(result.dtype).eps / 2 + 2e-6
    return float(((result.cpu().double() - exact).abs() / allowed).max())


def triton_kernel(device: torch.device) -> str:
    if device.type != "cuda":
        raise Skipped("needs a CUDA device")
    normalize = Normalize(MEAN, STD)
    normalize(torch.zeros(SHAPES[0], dtype=torch.uint8, device=device))
    if normalize.path != "Triton kernel":
        raise Skipped(f"not in use: {normalize.path}")
    return "it builds and runs"


def image_kernels() -> str:
    """Compile and probe the kernels. The later checks then run them, not their fallbacks."""
    names: dict[str, list[str]] = {}
    for kind, reason in kernels.wait().items():
        names.setdefault(reason, []).append(kind if isinstance(kind, str) else kind.__name__)
    if names:
        unused = "; ".join(f"{', '.join(kinds)}: {reason}" for reason, kinds in names.items())
        raise Skipped(f"not in use: {unused}")
    return "each is compiled, and passes its probe"


def table_lookup(device: torch.device) -> str:
    random, paths = torch.Generator().manual_seed(0), set()
    for shape, source, target, dtype in _cases():
        raw = torch.randint(256, shape, dtype=torch.uint8, generator=random)
        table = torch.randn(3, 256, generator=random).to(dtype)
        wanted = table[torch.arange(3).view(3, 1, 1), raw.long()]
        lookup, pixels = Lookup(), raw.contiguous(memory_format=source).to(device)
        for _ in range(2):  # The second call replays the first one's launch.
            result = lookup(pixels, table, channels_last=target == torch.channels_last)
            if not (result.is_contiguous(memory_format=target) and result.cpu().equal(wanted)):
                raise WrongResult(
                    f"wrong for {shape} from {source} to {dtype} in {target}: {lookup.path}"
                )
        paths.add(str(lookup.path))
    return f"{len(_cases())} cases are equal, by {' and '.join(sorted(paths))}"


def own_recipes(device: torch.device, paths: dict[str, str]) -> str:
    """Check `optimize` on every recipe, and add the states of its fast paths to `paths`."""
    with _own_sources() as sources:
        for source in sources:
            wanted = source.first(BATCHES)
            stats = _compare(optimize(source.open(), device), source, wanted, BATCHES, source.name)
            paths.update({name: stats.paths[name] for name in ("decode", "resize", "kernels")})
    return "every recipe gives the plain loader's batches, with and without workers"


def own_recipes_cached(device: torch.device, paths: dict[str, str]) -> str:
    with _own_sources() as sources:
        for source in sources:
            stats = _compare_cached(device, source, source.first(BATCHES), BATCHES)
            paths["cache"] = stats.paths["cache"]
    return "every recipe gives the plain loader's batches, on a miss and on a hit"


def wrapped(device: torch.device, source: DataSource, wanted: list[Any], count: int) -> str:
    _compare(PrefetchLoader(source.open(), device), source, wanted, count, "wrapped")
    return f"{len(wanted)} batches of {source.name} are equal, wrapped and unwrapped"


def optimized(device: torch.device, source: DataSource, wanted: list[Any], count: int) -> str:
    _compare(optimize(source.open(), device), source, wanted, count, "under optimize")
    return f"{len(wanted)} batches of {source.name} are equal, optimized and plain"


def cached(device: torch.device, source: DataSource, wanted: list[Any], count: int) -> str:
    _compare_cached(device, source, wanted, count)
    return f"{len(wanted)} batches of {source.name} are equal, on a miss and on a hit"


@contextmanager
def _own_sources() -> Iterator[list[DataSource]]:
    """Loaders of generated photos. A sample holds every recipe, so that few workers start."""
    with tempfile.TemporaryDirectory() as root:
        parts = {}
        for name in RECIPES:  # With files of its own, each recipe gets to miss the cache.
            folder = datasets.assorted_jpegs(Path(root, name), BATCHES * BATCH_SIZE)
            parts[name] = datasets.normalized(datasets.Folder(folder, SIZE, name))
        make = partial(DataLoader, StackDataset(**parts), BATCH_SIZE, shuffle=True)
        yield [
            DataSource("without workers", make),
            DataSource("with a worker", partial(make, num_workers=1)),
        ]


def _compare_cached(
    device: torch.device, source: DataSource, wanted: list[Any], count: int
) -> Stats:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for reading in READINGS:
            how = reading if source.is_users else f"{source.name}, {reading}"
            loader = optimize(source.open(), device, cache=folder)
            stats = _compare(loader, source, wanted, count, how)
        if stats.cache is None or not stats.cache.hits:
            raise Skipped(f"no image came from the cache, which is {stats.paths['cache']}")
    return stats


def _compare(
    loader: PrefetchLoader, source: DataSource, wanted: list[Any], count: int, how: str
) -> Stats:
    """Raise unless `loader` starts with `wanted`, which is `source.first(count)`."""
    with loader:
        found = list(itertools.islice(loader, count))
    problems = (
        difference(got, batch, f"batch {number}")
        for number, (got, batch) in enumerate(zip(found, wanted, strict=False))
    )
    problem = next(filter(None, problems), None)
    if problem is None and len(found) == len(wanted):
        return loader.stats
    if source.is_users and not source.repeats(wanted, count, tries=3):
        raise Skipped("even unwrapped and under one seed, it gives different batches each time")
    problem = problem or f"{len(found)} batches arrived, not {len(wanted)}"
    raise WrongResult(f"{how}, {problem}")
