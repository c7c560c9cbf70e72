"""The loops that `bench` compares. Each row is a function that returns its one or two loops."""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from time import perf_counter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from prefetch import Timer
from prefetch.batch.tree import Tree
from prefetch.cli import timing
from prefetch.cli.datasets import MEAN, STD
from prefetch.cli.display import Document
from prefetch.cli.errors import Skipped, describe, without_folders
from prefetch.cli.sources import Batches, epochs
from prefetch.cli.workload import Workload
from prefetch.device import device_module, has_streams

FILL_SECONDS = 6.0  # Fills the cache with about as much as a round then reads in 1.5 s.
RIVALS_DEPTH = 2  # as PrefetchLoader's


@dataclass
class Loop:
    """One way to run a row, and what was measured of it.

    Attributes:
        start: Yields endless batches that are ready for the step. May take DataLoader settings.
        limit: How many batches after each start may be timed.
        details: Returns more fields for the row's JSON, after the last round.
        loads: False if it repeats one batch, so that there are no workers and nothing to check.
        rates, cpu_seconds: The images a second and the CPU time of a batch, in each round.
    """

    description: str
    start: Callable[..., Batches]
    limit: float = math.inf
    details: Callable[[], Document] = dict
    loads: bool = True
    rates: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    host_bytes: int | None = None
    device_bytes: int | None = None

    def check(self, work: Workload, seconds: float) -> None:
        """Check the first batches, and measure the memory."""
        memory = timing.PeakMemory(work.device)

        def step(batch: Any) -> None:
            work.step(batch)
            memory.sample_if_due()

        with timing.running(self.start()) as batches:
            if self.loads:
                work.check(batches)
            memory.restart()
            self._run(work, batches, step, seconds)
            memory.sample()
        self.host_bytes, self.device_bytes = memory.host_bytes, memory.device_bytes

    def time(self, work: Workload, seconds: float) -> None:
        with timing.running(self.start()) as batches:
            speed = self._run(work, batches, work.step, seconds)
        self.rates.append(speed.batches_per_second * (work.batch_size or 1))
        self.cpu_seconds.append(speed.cpu_seconds_per_batch)

    def _run(
        self, work: Workload, batches: Batches, step: Callable[[Any], None], seconds: float
    ) -> timing.Timing:
        workers = work.source.workers if self.loads else 0
        warm_up = timing.warm_up_batches(workers, work.source.prefetch_factor)
        return timing.time_loop(batches, step, work.device, seconds, workers, warm_up, self.limit)


class ByHand:
    """Loads, moves and normalizes batches as a careful user does without this package."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        mean, std = (255 * torch.tensor(s).view(3, 1, 1).to(work.device) for s in (MEAN, STD))
        self._mean, self._std = mean.to(work.dtype), std.to(work.dtype)
        self._shift, self._scale = -mean / std, 1 / std
        self._normalize: Callable[[Tensor], Tensor] | None = None
        if work.normalizes:
            self._normalize = min(self._three_passes, self._one_operator, key=self._seconds_of)

    @property
    def description(self) -> str:
        if self._normalize is None:
            return "no normalization"
        is_fused = self._normalize == self._one_operator
        return f"uint8 normalized by {'one addcmul' if is_fused else 'to, sub_ and div_'}"

    @property
    def copying(self) -> str:
        """The start of a description, on a device that batches are copied to."""
        if not has_streams(self.work.device):
            return ""
        return (
            "non-blocking copy, " if self.work.source.loader is None else "pinned, non-blocking, "
        )

    def loader(self, **settings: Any) -> Any:
        """Open the source with its fastest settings: pinned, and with no needless transpose."""
        work = self.work
        best: dict[str, Any] = {"pin_memory": has_streams(work.device)}
        if work.channels_last and not work.source.is_users:
            best["collate_fn"] = _collate_channels_last
        return work.source.open(**best | settings)

    def finish(self, batch: Any, *, non_blocking: bool = True, normalize: bool = True) -> Any:
        """Move what is not on the device yet, and normalize, on the current stream."""
        work, tree = self.work, Tree(batch)
        non_blocking &= has_streams(work.device)  # unsafe on MPS
        leaves = [leaf.to(work.device, non_blocking=non_blocking) for leaf in tree.leaves]
        if self._normalize is not None:
            convert = self._normalize if normalize else self._cast
            for position in work.locate_images(tree):
                leaves[position] = convert(leaves[position])
        return tree.build(leaves)

    def _cast(self, images: Tensor) -> Tensor:
        work = self.work
        return images.to(work.dtype, memory_format=work.layout).contiguous(
            memory_format=work.layout
        )

    def _three_passes(self, images: Tensor) -> Tensor:
        return self._cast(images).sub_(self._mean).div_(self._std)

    def _one_operator(self, images: Tensor) -> Tensor:
        out = torch.empty_like(images, dtype=self.work.dtype, memory_format=self.work.layout)
        return torch.addcmul(self._shift, images, self._scale, out=out)

    def _seconds_of(self, normalize: Callable[[Tensor], Tensor]) -> float:
        work, best = self.work, math.inf
        images = work.images[0].to(work.device)
        if not work.source.is_users:
            images = images.contiguous(memory_format=work.layout)
        for _ in range(5):
            with Timer(work.device) as timer:
                normalize(images)
            best = min(best, timer.seconds)
        return best


def _collate_channels_last(samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    """Stacks pixels in the order that a decoder leaves them in, which is a plain copy."""
    images, labels = default_collate([(image.permute(1, 2, 0), label) for image, label in samples])
    return images.permute(0, 3, 1, 2), labels


def plain(hand: ByHand) -> list[Loop]:
    source = hand.work.source

    def start() -> Batches:
        for batch in epochs(source.open_plain()):
            yield hand.finish(batch, non_blocking=False, normalize=source.is_users)

    what = "a DataLoader whose torchvision transform ends in Normalize"
    if source.is_users:
        what = "your loader" + (f", {hand.description}" if hand.work.normalizes else "")
    return [Loop(what + (", blocking copy" if hand.work.device.type != "cpu" else ""), start)]


def baseline(hand: ByHand) -> list[Loop]:
    def start(**settings: Any) -> Batches:
        for batch in epochs(hand.loader(**settings)):
            yield hand.finish(batch)

    work = f"{hand.description} in the loop" if hand.work.normalizes else "nothing to normalize"
    return [Loop(f"by hand: {hand.copying}{work}", start)]


def prefetch(hand: ByHand) -> list[Loop]:
    def start(**settings: Any) -> Batches:
        return epochs(hand.work.prefetched(hand.work.source.open(**settings)))

    what = "PrefetchLoader(loader, mean=..., std=...) over uint8 images"
    return [Loop(what if hand.work.normalizes else "PrefetchLoader(loader)", start)]


def optimize(hand: ByHand, *, cache: bool = False) -> list[Loop]:
    work, all_stats = hand.work, []
    what, count = "prefetch.optimize(plain loader)", None
    if cache:
        what, count = "the same with cache=True, from the second epoch on", _fill_cache(work)

    def start() -> Batches:
        loader = work.optimized(work.source.open_plain(), cache=cache)
        all_stats.append(loader.stats)
        yield from epochs(loader)

    def details() -> Document:
        stats = all_stats[-1]
        use = stats.cache and {
            "hit_rate": stats.cache.hit_rate,
            "bytes": stats.cache.size,
            "budget_bytes": stats.cache.budget,
            "batches": count,
        }
        paths = {name: without_folders(state) for name, state in stats.paths.items()}
        return {"paths": paths, "sample_seconds": stats.sample_times, "cache": use}

    return [Loop(what, start, count or math.inf, details)]


def cached(hand: ByHand) -> list[Loop]:
    if not (hand.work.source.is_users or hand.work.source.reads_files):
        raise Skipped("these images are decoded already")
    return optimize(hand, cache=True)


def _fill_cache(work: Workload) -> int | None:
    """Read an epoch and return None, or read the start of a long one and return its batches.

    Every start is seeded alike, so each round reads those same batches first.
    """
    source = work.source
    warm_up = timing.warm_up_batches(source.workers, source.prefetch_factor)
    least = source.count + warm_up + 4 * max(source.workers, 1)
    epoch = deadline = math.inf
    if source.reads_files:  # Our own loaders never end.
        epoch = math.ceil(len(source.loader.dataset) / source.loader.batch_size)
    cached_batches = None
    with work.optimized(source.open_plain(), cache=True) as loader:
        for count, _ in enumerate(loader, 1):
            deadline = min(deadline, perf_counter() + FILL_SECONDS)  # Start-up does not count.
            if count >= epoch:
                break
            is_off = loader.stats.paths["cache"].startswith("off")
            if count >= least and (is_off or perf_counter() > deadline):
                cached_batches = count
                break
    if (state := loader.stats.paths["cache"]).startswith("off"):
        raise Skipped(state.removeprefix("off: "))
    return cached_batches


def ceiling(hand: ByHand) -> list[Loop]:
    if hand.work.model is None:
        raise Skipped("without a model there is no step to time")
    what = "the step alone, on a batch that is already on the device"
    return [Loop(what, lambda: epochs([hand.work.ready_batch()]), loads=False)]


# The rivals run over the baseline's DataLoader. Each is named after its distribution.


def timm(hand: ByHand) -> list[Loop]:
    loaders, work = _import("timm.data.loader"), hand.work
    is_pair = isinstance(work.sample, list | tuple) and list(map(type, work.sample)) == [Tensor] * 2
    if not (is_pair and work.normalizes and work.is_stacked):
        raise Skipped("it takes only a pair of tensors: uint8 images and targets")

    def start(**settings: Any) -> Batches:
        loader = loaders.PrefetchLoader(
            hand.loader(**settings), MEAN, STD, device=work.device, img_dtype=work.dtype
        )
        for images, targets in epochs(loader):
            yield images.contiguous(memory_format=work.layout), targets

    loops = [Loop("its PrefetchLoader, with the baseline's collate", start)]
    if not work.source.is_users:
        fast = partial(start, collate_fn=loaders.fast_collate)
        loops.append(Loop("its PrefetchLoader, with fast_collate", fast))
    return loops


def spdl(hand: ByHand) -> list[Loop]:
    pipelines, io = _import("spdl.pipeline"), _import("spdl.io")
    _require_cuda(hand, "transfer_tensor_h2d")
    if hand.work.device.index != int(os.environ.get("LOCAL_RANK", 0)):
        raise Skipped("transfer_tensor_h2d copies only to the device that LOCAL_RANK names")

    def start() -> Batches:
        # A thread of its own keeps the copies on one stream, as SPDL's guide advises.
        with ThreadPoolExecutor(1) as thread, closing(epochs(hand.loader())) as source:
            builder = pipelines.PipelineBuilder().add_source(source)
            builder = builder.pipe(io.transfer_tensor_h2d, executor=thread).add_sink(RIVALS_DEPTH)
            pipeline = builder.build(num_threads=1)
            with pipeline.auto_stop():
                for batch in pipeline:
                    yield _record_and_finish(hand, batch)

    return [Loop(f"transfer_tensor_h2d in a Pipeline, {hand.description} in the loop", start)]


def torchdata(hand: ByHand) -> list[Loop]:
    nodes = _import("torchdata.nodes")

    def start(on_thread: bool) -> Batches:
        is_stopping = False
        with closing(epochs(hand.loader())) as source:
            node = nodes.IterableWrapper(takewhile(lambda _: not is_stopping, source))
            if on_thread:
                node = nodes.Mapper(node, hand.finish)
            batches = iter(nodes.Loader(nodes.Prefetcher(node, RIVALS_DEPTH, snapshot_frequency=0)))
            try:
                for batch in batches:
                    yield batch if on_thread else hand.finish(batch)
            finally:
                # Only the end of its source stops its thread for sure. Left running, the thread
                # would slow the next row, or abort the interpreter at exit.
                is_stopping = True
                for _ in batches:
                    pass

    what = f"nodes.Prefetcher, {hand.copying}{hand.description}"
    return [
        Loop(f"{what} in the loop", partial(start, on_thread=False)),
        Loop(f"{what} on its thread", partial(start, on_thread=True)),
    ]


def torchtnt(hand: ByHand) -> list[Loop]:
    prefetchers = _import("torchtnt.utils.data.data_prefetcher")
    _require_cuda(hand, "CudaDataPrefetcher")

    def start() -> Batches:
        # Given a generator, as it would start a DataLoader's workers twice.
        with closing(epochs(hand.loader())) as source:
            for batch in prefetchers.CudaDataPrefetcher(source, hand.work.device, RIVALS_DEPTH):
                yield _record_and_finish(hand, batch)

    return [Loop(f"CudaDataPrefetcher, {hand.description} in the loop", start)]


def accelerate(hand: ByHand) -> list[Loop]:
    loaders, device = _import("accelerate.data_loader"), hand.work.device
    if hand.work.source.loader is None:
        raise Skipped("it takes only a DataLoader")

    def start() -> Batches:
        loader = loaders.prepare_data_loader(
            hand.loader(),
            device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            non_blocking=has_streams(device),
        )
        for batch in epochs(loader):
            yield hand.finish(batch)

    return [Loop(f"a prepared loader, {hand.copying}{hand.description} in the loop", start)]


def _import(module: str) -> ModuleType:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise Skipped("not installed; the extra `rivals` has it")
    try:
        return importlib.import_module(module)
    except Exception as error:
        is_old = getattr(error, "name", None) == "pkg_resources"
        why = "it needs pkg_resources, from setuptools<81" if is_old else describe(error)
        raise Skipped(f"cannot be imported: {why}") from error


def _require_cuda(hand: ByHand, call: str) -> None:
    if hand.work.device.type != "cuda":
        raise Skipped(f"{call} needs CUDA")


def _record_and_finish(hand: ByHand, batch: Any) -> Any:
    """Call `record_stream`, which these rivals leave to the loop, and then normalize."""
    device = hand.work.device
    stream = device_module(device).current_stream(device)
    for leaf in Tree(batch).leaves:
        if leaf.device == device:
            leaf.record_stream(stream)
    return hand.finish(batch)


MakeLoops = Callable[[ByHand], list[Loop]]

ROWS: dict[str, MakeLoops] = {
    row.__name__: row for row in (plain, baseline, prefetch, optimize, cached, ceiling)
}
RIVALS: dict[str, MakeLoops] = {
    row.__name__: row for row in (timm, spdl, torchdata, torchtnt, accelerate)
}
