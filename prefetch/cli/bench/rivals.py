"""Other prefetchers, over the baseline's DataLoader. Each is named after its distribution."""

import importlib
import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor

from prefetch.batch.tree import Tree
from prefetch.cli.bench.by_hand import ByHand
from prefetch.cli.bench.rows import copying
from prefetch.cli.bench.setup import Row, Setup, Unavailable
from prefetch.cli.data.datasets import MEAN, STD
from prefetch.cli.data.sources import Batches, epochs
from prefetch.cli.errors import describe
from prefetch.device import device_module, has_streams

DEPTH = 2  # as PrefetchLoader's


def timm(hand: ByHand) -> list[Setup]:
    loaders, work = _load("timm.data.loader"), hand.work
    is_pair = isinstance(work.sample, list | tuple) and list(map(type, work.sample)) == [Tensor] * 2
    if not (is_pair and work.normalizes and work.is_stacked):
        raise Unavailable("it takes only a pair of tensors: uint8 images and targets")

    def start(**settings: Any) -> Batches:
        loader = loaders.PrefetchLoader(
            hand.loader(**settings), MEAN, STD, device=work.device, img_dtype=work.dtype
        )
        for images, targets in epochs(loader):
            yield images.contiguous(memory_format=work.layout), targets

    setups = [Setup("its PrefetchLoader, with the baseline's collate", start)]
    if not work.source.is_users:
        fast = partial(start, collate_fn=loaders.fast_collate)
        setups.append(Setup("its PrefetchLoader, with fast_collate", fast))
    return setups


def spdl(hand: ByHand) -> list[Setup]:
    pipelines, io = _load("spdl.pipeline"), _load("spdl.io")
    _require_cuda(hand, "transfer_tensor_h2d")
    if hand.work.device.index != int(os.environ.get("LOCAL_RANK", 0)):
        raise Unavailable("transfer_tensor_h2d copies only to the device that LOCAL_RANK names")

    def start() -> Batches:
        # A thread of its own keeps the copies on one stream, as SPDL's guide advises.
        with ThreadPoolExecutor(1) as thread, closing(epochs(hand.loader())) as source:
            builder = pipelines.PipelineBuilder().add_source(source)
            builder = builder.pipe(io.transfer_tensor_h2d, executor=thread).add_sink(DEPTH)
            pipeline = builder.build(num_threads=1)
            with pipeline.auto_stop():
                for batch in pipeline:
                    yield _take_over(hand, batch)

    return [Setup(f"transfer_tensor_h2d in a Pipeline, {hand.description} in the loop", start)]


def torchdata(hand: ByHand) -> list[Setup]:
    nodes = _load("torchdata.nodes")

    def start(on_thread: bool) -> Batches:
        node = nodes.IterableWrapper(epochs(hand.loader()))
        if on_thread:
            node = nodes.Mapper(node, hand.finish)
        for batch in nodes.Loader(nodes.Prefetcher(node, DEPTH, snapshot_frequency=0)):
            yield batch if on_thread else hand.finish(batch)

    what = f"nodes.Prefetcher, {copying(hand)}{hand.description}"
    return [
        Setup(f"{what} in the loop", partial(start, on_thread=False)),
        Setup(f"{what} on its thread", partial(start, on_thread=True)),
    ]


def torchtnt(hand: ByHand) -> list[Setup]:
    prefetchers = _load("torchtnt.utils.data.data_prefetcher")
    _require_cuda(hand, "CudaDataPrefetcher")

    def start() -> Batches:
        # Given a generator, as it would start a DataLoader's workers twice.
        with closing(epochs(hand.loader())) as source:
            for batch in prefetchers.CudaDataPrefetcher(source, hand.work.device, DEPTH):
                yield _take_over(hand, batch)

    return [Setup(f"CudaDataPrefetcher, {hand.description} in the loop", start)]


def accelerate(hand: ByHand) -> list[Setup]:
    loaders, device = _load("accelerate.data_loader"), hand.work.device
    if hand.work.source.loader is None:
        raise Unavailable("it takes only a DataLoader")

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

    return [Setup(f"a prepared loader, {copying(hand)}{hand.description} in the loop", start)]


def _load(module: str) -> Any:
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise Unavailable("not installed; the extra `rivals` has it")
    try:
        return importlib.import_module(module)
    except Exception as error:
        is_old = getattr(error, "name", None) == "pkg_resources"
        why = "it needs pkg_resources, from setuptools<81" if is_old else describe(error)
        raise Unavailable(f"cannot be imported: {why}") from error


def _require_cuda(hand: ByHand, call: str) -> None:
    if hand.work.device.type != "cuda":
        raise Unavailable(f"{call} needs CUDA")


def _take_over(hand: ByHand, batch: Any) -> Any:
    """These rivals leave it to the loop to keep their stream from reusing memory too early."""
    device = hand.work.device
    stream = device_module(device).current_stream(device)
    for leaf in Tree(batch).leaves:
        if leaf.device == device:
            leaf.record_stream(stream)
    return hand.finish(batch)


RIVALS: dict[str, Row] = {
    row.__name__: row for row in (timm, spdl, torchdata, torchtnt, accelerate)
}
