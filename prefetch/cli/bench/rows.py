"""The rows that every run has. Each gives its setups, of which the fastest is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch.cli.bench.by_hand import ByHand, NormalizedSamples
from prefetch.cli.data.sources import Batches, epochs
from prefetch.device import has_streams


class Setup(NamedTuple):
    description: str
    start: Callable[..., Batches]  # endless batches with the work done; takes DataLoader settings


class Unavailable(Exception):
    """Why a row cannot do this work here."""


Row = Callable[[ByHand], list[Setup]]


def plain(hand: ByHand) -> list[Setup]:
    source = hand.work.source

    def start() -> Batches:
        settings: dict[str, Any] = {}
        if not source.is_users:
            settings["dataset"] = NormalizedSamples(source.loader.dataset)
        for batch in epochs(source.open(**settings)):
            yield hand.finish(batch, non_blocking=False, normalize=source.is_users)

    what = f"your loader, {hand.description}" if source.is_users else "float32 from the dataset"
    return [Setup(what + (", blocking copy" if hand.work.device.type != "cpu" else ""), start)]


def baseline(hand: ByHand) -> list[Setup]:
    def start(**settings: Any) -> Batches:
        for batch in epochs(hand.loader(**settings)):
            yield hand.finish(batch)

    return [Setup(f"{copying(hand)}{hand.description} in the loop", start)]


def prefetch(hand: ByHand) -> list[Setup]:
    def start(**settings: Any) -> Batches:
        yield from hand.work.prefetched(hand.work.source.open(**settings))

    return [Setup("PrefetchLoader with its defaults", start)]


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
    "ceiling": ceiling,
}
