"""The rows that every run has. Each gives its setups, of which the fastest is kept."""

from typing import Any

from prefetch.cli.bench.by_hand import ByHand
from prefetch.cli.bench.optimized import cached, optimize
from prefetch.cli.bench.setup import Row, Setup, Unavailable
from prefetch.cli.data.sources import Batches, epochs, epochs_then_close
from prefetch.device import has_streams


def plain(hand: ByHand) -> list[Setup]:
    source = hand.work.source

    def start() -> Batches:
        for batch in epochs(source.open_plain()):
            yield hand.finish(batch, non_blocking=False, normalize=source.is_users)

    what = "a DataLoader whose torchvision transform ends in Normalize"
    if source.is_users:
        what = "your loader" + (f", {hand.description}" if hand.work.normalizes else "")
    return [Setup(what + (", blocking copy" if hand.work.device.type != "cpu" else ""), start)]


def baseline(hand: ByHand) -> list[Setup]:
    def start(**settings: Any) -> Batches:
        for batch in epochs(hand.loader(**settings)):
            yield hand.finish(batch)

    work = f"{hand.description} in the loop" if hand.work.normalizes else "nothing to normalize"
    return [Setup(f"by hand: {copying(hand)}{work}", start)]


def prefetch(hand: ByHand) -> list[Setup]:
    def start(**settings: Any) -> Batches:
        yield from epochs_then_close(hand.work.prefetched(hand.work.source.open(**settings)))

    what = "PrefetchLoader(loader, mean=..., std=...) over uint8 images"
    return [Setup(what if hand.work.normalizes else "PrefetchLoader(loader)", start)]


def ceiling(hand: ByHand) -> list[Setup]:
    if hand.work.model is None:
        raise Unavailable("without a model there is no step to time")

    def start() -> Batches:
        yield from epochs([hand.work.ready_batch()])

    return [Setup("the step alone, on a batch that is already on the device", start)]


def copying(hand: ByHand) -> str:
    if not has_streams(hand.work.device):
        return ""
    return "non-blocking copy, " if hand.work.source.loader is None else "pinned, non-blocking, "


ROWS: dict[str, Row] = {
    "plain": plain,
    "baseline": baseline,
    "prefetch": prefetch,
    "optimize": optimize,
    "cached": cached,
    "ceiling": ceiling,
}
