"""Checks that batches have the right values."""

import itertools
from typing import Any

import torch
from torch.utils.data import DataLoader

from prefetch import Normalize, PrefetchLoader
from prefetch.cli.check.outcome import Failed, Skipped
from prefetch.cli.data.datasets import MEAN, STD, Decoded
from prefetch.cli.data.equality import difference
from prefetch.cli.data.sources import Source
from prefetch.cli.measure.workload import normalized_in_float64

SHAPES = ((4, 3, 224, 224), (3, 3, 37, 53))


def loader_with_workers(device: torch.device, paths: dict[str, str]) -> str:
    """Also fills in which fast paths that loader was on."""
    source = DataLoader(Decoded(size=64, count=48), batch_size=8, num_workers=1)
    with PrefetchLoader(source, device, mean=MEAN, std=STD) as loader:
        batches = list(loader)
        paths.update(loader.stats.paths)
    wanted = list(DataLoader(source.dataset, batch_size=8))
    if len(batches) != len(wanted):
        raise Failed(f"{len(batches)} batches arrived, not {len(wanted)}")
    for number, ((images, labels), (raw, raw_labels)) in enumerate(
        zip(batches, wanted, strict=True)
    ):
        if not (_error(images, raw) <= 1 and labels.cpu().equal(raw_labels)):
            raise Failed(f"batch {number} is wrong")
    return f"{len(batches)} batches arrived in order, normalized"


def cases() -> list[tuple[tuple[int, ...], torch.memory_format, torch.memory_format, torch.dtype]]:
    """Each shape, from each layout to each, in each dtype."""
    layouts = (torch.contiguous_format, torch.channels_last)
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    return list(itertools.product(SHAPES, layouts, layouts, dtypes))


def normalization(device: torch.device) -> str:
    random, paths = torch.Generator().manual_seed(0), set()
    for shape, source, target, dtype in cases():
        raw = torch.randint(256, shape, dtype=torch.uint8, generator=random)
        normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=target == torch.channels_last)
        result = normalize(raw.contiguous(memory_format=source).to(device))
        case = f"{shape} from {source} to {dtype} in {target}, by {normalize.path}"
        if result.dtype != dtype or not result.is_contiguous(memory_format=target):
            raise Failed(f"wrong dtype or layout for {case}")
        if not (error := _error(result, raw)) <= 1:
            raise Failed(f"{error:.3g} times the error of rounding for {case}")
        paths.add(str(normalize.path))
    return f"{len(cases())} cases match float64 to rounding, by {' and '.join(sorted(paths))}"


def _error(result: torch.Tensor, raw: torch.Tensor) -> float:
    """The largest, in units of what float32 arithmetic and one rounding may cost."""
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


def users_loader(device: torch.device, source: Source | None, wanted: list[Any], count: int) -> str:
    if source is None:
        raise Skipped("name it with --loader")
    with PrefetchLoader(source.open(), device) as loader:
        found = list(itertools.islice(loader, count))
    require_equal(found, wanted, source, count, "wrapped")
    return f"{len(wanted)} batches of {source.name} are equal, wrapped and unwrapped"


def require_equal(
    found: list[Any], wanted: list[Any], source: Source, count: int, how: str
) -> None:
    """Fail unless `found` equals `wanted`, which is up to `count` batches of the plain source."""
    problems = (
        difference(got, batch, f"batch {number}")
        for number, (got, batch) in enumerate(zip(found, wanted, strict=False))
    )
    problem = next(filter(None, problems), None)
    if problem is None and len(found) == len(wanted):
        return
    if source.is_users and not source.repeats(wanted, count, tries=3):
        raise Skipped("even unwrapped and under one seed, it gives different batches each time")
    problem = problem or f"{len(found)} batches arrived, not {len(wanted)}"
    raise Failed(f"{how}, {problem}")
