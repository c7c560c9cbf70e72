"""Checks that PrefetchLoader, `optimize` and the cache give batches with the right values."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset

from prefetch import Normalize, PrefetchLoader, Stats, optimize
from prefetch.cli import datasets
from prefetch.cli.datasets import MEAN, STD
from prefetch.cli.errors import Skipped, WrongResult
from prefetch.cli.recipes import RECIPES
from prefetch.cli.sources import DataSource, difference
from prefetch.normalize.lookup import Lookup
from prefetch.vision import kernels

SHAPES = ((4, 3, 224, 224), (3, 3, 37, 53))
SIZE, BATCH_SIZE, BATCHES = 112, 4, 2
# A result may be cached only once it has come up again, so the third reading can differ.
READINGS = ("as the cache fills", "from the cache", "from the cache again")

# Raises unless a source's first batches stay the same when it is wrapped in some way.
Comparison = Callable[[DataSource, torch.device], Stats]


def loader_with_workers(paths: dict[str, str], device: torch.device) -> str:
    """Check a DataLoader's order and values, and add the states of its fast paths to `paths`."""
    dataset = datasets.Decoded(size=64, count=48)
    source = DataLoader(dataset, batch_size=8, num_workers=1)
    with PrefetchLoader(source, device, mean=MEAN, std=STD) as loader:
        images, labels = (torch.cat(column) for column in zip(*loader, strict=True))
        paths.update(loader.stats.paths)
    raw, raw_labels = next(iter(DataLoader(dataset, batch_size=len(dataset))))
    if not (labels.cpu().equal(raw_labels) and _error(images, raw) <= 1):
        raise WrongResult("the batches are not the DataLoader's, normalized")
    return f"{len(source)} batches arrived in order, normalized"


def _cases(device: torch.device) -> Iterator[tuple[Tensor, torch.dtype, torch.memory_format, str]]:
    """Pixels of each shape and layout, with each dtype and layout of a result, and their name."""
    random = torch.Generator().manual_seed(0)
    layouts = (torch.contiguous_format, torch.channels_last)
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    for shape, source, target, dtype in itertools.product(SHAPES, layouts, layouts, dtypes):
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=random)
        name = f"{shape} from {source} to {dtype} in {target}"
        yield pixels.contiguous(memory_format=source).to(device), dtype, target, name


def normalization(device: torch.device) -> str:
    paths = []
    for pixels, dtype, layout, case in _cases(device):
        normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=layout == torch.channels_last)
        result = normalize(pixels)
        if result.dtype != dtype or not result.is_contiguous(memory_format=layout):
            raise WrongResult(f"wrong dtype or layout for {case}, by {normalize.path}")
        if not (error := _error(result, pixels)) <= 1:
            raise WrongResult(f"{error:.3g} times the rounding for {case}, by {normalize.path}")
        paths.append(str(normalize.path))
    return f"{len(paths)} cases match float64 to rounding, by {' and '.join(sorted(set(paths)))}"


def _error(result: Tensor, pixels: Tensor) -> float:
    """The largest error, where 1 is what float32 arithmetic and one rounding may cause."""
    mean, std = (torch.tensor(s, dtype=torch.float64).view(3, 1, 1) for s in (MEAN, STD))
    exact = (pixels.cpu().double() / 255 - mean) / std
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


def image_kernels(device: torch.device) -> str:
    """Compile and probe the kernels. The later checks then run them, not their fallbacks."""
    names: dict[str, list[str]] = {}
    for kind, reason in kernels.wait().items():
        names.setdefault(reason, []).append(kind if isinstance(kind, str) else kind.__name__)
    if names:
        unused = "; ".join(f"{', '.join(kinds)}: {reason}" for reason, kinds in names.items())
        raise Skipped(f"not in use: {unused}")
    return "each is compiled, and passes its probe"


def table_lookup(device: torch.device) -> str:
    floats, paths = torch.randn(3, 256, generator=torch.Generator().manual_seed(0)), []
    for pixels, dtype, layout, case in _cases(device):
        lookup, table = Lookup(), floats.to(dtype)
        wanted = table[torch.arange(3).view(3, 1, 1), pixels.cpu().long()]
        for _ in range(2):  # The second call replays the first one's launch.
            result = lookup(pixels, table, channels_last=layout == torch.channels_last)
            if not (result.is_contiguous(memory_format=layout) and result.cpu().equal(wanted)):
                raise WrongResult(f"wrong for {case}: {lookup.path}")
        paths.append(str(lookup.path))
    return f"{len(paths)} cases are equal, by {' and '.join(sorted(set(paths)))}"


def on_recipes(compare: Comparison, paths: dict[str, str], device: torch.device) -> str:
    """Compare on generated photos, and add the states of the fast paths for images to `paths`."""
    with tempfile.TemporaryDirectory() as root:
        parts = {}  # A sample holds every recipe, so that few workers start.
        for name in RECIPES:  # With files of its own, each recipe gets to miss the cache.
            folder = datasets.assorted_jpegs(Path(root, name), BATCHES * BATCH_SIZE)
            parts[name] = datasets.normalized(datasets.Folder(folder, SIZE, name))
        for workers, name in enumerate(["without workers", "with a worker"]):
            make = partial(DataLoader, StackDataset(**parts), BATCH_SIZE, shuffle=True)
            stats = compare(DataSource(name, make, BATCHES, workers=workers), device)
    shown = ("cache",) if stats.cache else ("decode", "resize", "kernels")
    paths.update({name: stats.paths[name] for name in shown})
    return "every recipe gives the plain loader's batches, with and without workers"


def on_users_loader(compare: Comparison, source: DataSource | None, device: torch.device) -> str:
    if source is None:
        raise Skipped("name it with --loader")
    compare(source, device)
    return f"{len(source.first_batches)} batches of {source.name} are the plain loader's"


def wrapped(source: DataSource, device: torch.device) -> Stats:
    return _compare(PrefetchLoader(source.open(), device), source)


def optimized(source: DataSource, device: torch.device) -> Stats:
    return _compare(optimize(source.open(), device), source)


def cached(source: DataSource, device: torch.device) -> Stats:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for reading in READINGS:
            stats = _compare(optimize(source.open(), device, cache=folder), source, reading)
        if stats.cache is None or not stats.cache.hits:
            raise Skipped(f"no image came from the cache, which is {stats.paths['cache']}")
    return stats


def _compare(loader: PrefetchLoader, source: DataSource, reading: str = "") -> Stats:
    """Raise unless `loader` starts with the source's first batches."""
    with loader:
        found, wanted = list(itertools.islice(loader, source.count)), source.first_batches
    pairs = enumerate(zip(found, wanted, strict=False))
    problem = next(filter(None, (difference(*pair, f"batch {n}") for n, pair in pairs)), None)
    if problem is None and len(found) == len(wanted):
        return loader.stats
    if not source.is_repeatable:
        raise Skipped("even unwrapped and under one seed, it gives different batches each time")
    problem = problem or f"{len(found)} batches arrived, not {len(wanted)}"
    where = "" if source.is_users else source.name
    raise WrongResult(", ".join(filter(None, [where, reading, problem])))
