"""Checks that a saved state comes from a loader that was built like this one."""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from prefetch.device import rank_and_world_size
from prefetch.resume.position import Checkpoint
from prefetch.source import traits

_PERSISTENCE = "persistent_workers"


class IncompleteState(ValueError):
    """The state fits its loader, and lacks something that an exact resume needs."""


def describe(loader: Any) -> dict[str, Any]:
    """The settings that a state must match. The keys are part of the saved format."""
    is_dataloader, samplers = isinstance(loader, DataLoader), traits.samplers(loader)
    description: dict[str, Any] = {
        "world size": rank_and_world_size()[1],
        "statefulness": traits.is_stateful(loader),
        "length": length_of(loader.dataset if is_dataloader else loader),
        "batch size": _batch_size(loader) if is_dataloader else None,
        "samplers": [type(sampler).__name__ for sampler in samplers],
        "number of set_epoch methods": len(traits.epoch_listeners(loader)),
    }
    if not traits.has_custom_sampler(loader):  # which may make its generator when it first runs
        description["number of generators"] = len(traits.own_generators(loader))
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler):
            description["shard"] = f"{sampler.rank} of {sampler.num_replicas}"
        # The workers' seed comes from the same RNG as the shuffle, and only new workers draw one.
        is_shared = getattr(sampler, "generator", sampler) is getattr(loader, "generator", None)
        if is_shared and is_dataloader and not traits.is_stateful(loader):
            description[_PERSISTENCE] = traits.is_persistent(loader)
    return description


def check(checkpoint: Checkpoint, loader: Any, strict: bool) -> None:
    """Raise if the state does not fit `loader`. A key that either side lacks is not compared."""
    saved = checkpoint.loader
    for name, value in describe(loader).items():
        if saved.get(name, value) != value and (strict or name != _PERSISTENCE):
            remedy = "pass strict=False" if name == _PERSISTENCE else "start without the state"
            raise ValueError(
                f"This state is of another loader: its {name} was {saved[name]}, and here it "
                f"is {value}. Build the loader as it was, or {remedy}."
            )
    is_unordered = getattr(loader, "in_order", True) is False and not traits.is_stateful(loader)
    if checkpoint.batches and is_unordered:
        raise ValueError(
            "With in_order=False, a count of batches does not say which were delivered. "
            "Use in_order=True, or a state saved between epochs."
        )
    for gap in _gaps(checkpoint, loader):
        if strict and not checkpoint.is_old:
            raise IncompleteState(f"{gap} To go on regardless, pass strict=False.")
        warnings.warn(gap, stacklevel=4)


def _gaps(checkpoint: Checkpoint, loader: Any) -> Iterator[str]:
    """What an exact resume needs, and the state lacks."""
    if checkpoint.lacks_rngs:
        yield (
            "The dataset holds more RNGs than a state has room for, so some would repeat their "
            "draws. Have them share one, or derive each from the epoch and the sample's index."
        )
    if checkpoint.unreadable:
        yield (
            f"The position of {', '.join(checkpoint.unreadable)} cannot be saved, so the coming "
            "epochs may repeat the first ones. Keep that state in plain data, or give its owner "
            "state_dict and load_state_dict."
        )
    if checkpoint.batches and (name := _sampler_that_torchdata_leaves_out(loader)):
        yield (
            f"A StatefulDataLoader saves only a count for a {name}, so if that shuffles, samples "
            "may repeat or be lost. Give it state_dict methods, or use a plain DataLoader."
        )


def _sampler_that_torchdata_leaves_out(loader: Any) -> str:
    if not (traits.is_torchdata_loader(loader) and traits.is_indexed(loader)):
        return ""
    for sampler in traits.samplers(loader):
        is_own = type(sampler).__module__.startswith("torchdata")
        may_shuffle = hasattr(sampler, "generator") or not traits.is_stock_sampler(sampler)
        is_covered = is_own or traits.is_stateful(sampler) or hasattr(sampler, "set_epoch")
        if may_shuffle and not is_covered:
            return type(sampler).__name__
    return ""


def length_of(sized: Any) -> int | None:
    try:
        return len(sized) if isinstance(sized, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _batch_size(loader: DataLoader[Any]) -> int | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if type(size) is int else None
