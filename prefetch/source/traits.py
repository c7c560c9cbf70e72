"""What can be known about the user's loader without reading from it."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from prefetch.dataloader_private import iterates_as
from prefetch.installed import package_of


def is_from_torch(code: Any) -> bool:
    """Whether torch or torchdata defines this class or function."""
    return getattr(code, "__module__", "").partition(".")[0] in ("torch", "torchdata")


def is_stock(loader: Any) -> bool:
    """Whether it is a DataLoader that iterates as torch or torchdata wrote it."""
    return isinstance(loader, DataLoader) and is_from_torch(type(loader).__iter__)


def stock_class(loader: DataLoader[Any]) -> type[DataLoader[Any]]:
    """The nearest of its classes that is torch's or torchdata's."""
    return next(c for c in type(loader).__mro__ if is_from_torch(c) and issubclass(c, DataLoader))


def can_copy(loader: Any) -> bool:
    """Whether its settings alone decide its batches, so that a private copy can run for it."""
    if not is_stock(loader):
        return False
    base = stock_class(loader)
    # A state of the subclass's own making may look into the iterator, which a copy would hide.
    return iterates_as(type(loader), base) and is_stateful(loader) == is_stateful(base)


def is_torchdata_loader(loader: Any) -> bool:
    """Whether it is a `StatefulDataLoader`, or a subclass that iterates as one."""
    return can_copy(loader) and stock_class(loader) is not DataLoader


def is_dataloader(loader: Any) -> bool:
    return isinstance(loader, DataLoader)


def is_accelerate_loader(loader: Any) -> bool:
    """Whether Accelerate has prepared it. A wrapper that only forwards its attributes is not."""
    return {"base_dataloader", "gradient_state"} <= getattr(loader, "__dict__", {}).keys()


def is_timm_loader(loader: Any) -> bool:
    """Whether this is the prefetching loader that timm's `create_loader` returns."""
    return type(loader) is getattr(sys.modules.get("timm.data.loader"), "PrefetchLoader", None)


def is_web_loader(loader: Any) -> bool:
    """Whether this is a webdataset pipeline that starts with a DataLoader, as `WebLoader` is."""
    pipeline = getattr(sys.modules.get("webdataset"), "DataPipeline", None)
    return (
        pipeline is not None
        and getattr(type(loader), "__iter__", None) is pipeline.__iter__
        and [type(stage) for stage in loader.pipeline[:1]] == [DataLoader]
    )


def data_loader_in(loader: Any) -> DataLoader[Any] | None:
    """The loader itself, or the one that it wraps as timm's and webdataset's loaders do."""
    held = getattr(loader, "__dict__", {})
    stages = held.get("pipeline")
    candidates = [loader, held.get("loader"), *(stages if isinstance(stages, list) else ())]
    return next((found for found in candidates if isinstance(found, DataLoader)), None)


def is_in_memory(loader: Any) -> bool:
    """Whether it is a list, tuple or range, so that reading it runs none of the user's code."""
    return type(loader) in (list, tuple, range)


def is_indexed(loader: Any) -> bool:
    """Whether it is a DataLoader whose sampler decides what is read."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_stateful(loader: Any) -> bool:
    return all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict"))


def has_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def is_persistent(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) is True


def samplers(loader: Any) -> list[Any]:
    """The sampler, the batch sampler and any sampler inside those, each once."""
    found = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    for sampler in found:
        for inner in (getattr(sampler, name, None) for name in ("sampler", "batch_sampler")):
            if inner is not None and not any(inner is seen for seen in found):
                found.append(inner)
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def own_generators(loader: Any) -> list[torch.Generator]:
    generators = (getattr(owner, "generator", None) for owner in (loader, *samplers(loader)))
    return list({id(g): g for g in generators if isinstance(g, torch.Generator)}.values())


def epoch_listeners(loader: Any) -> list[Any]:
    """The samplers, dataset and loader, as far as they have a `set_epoch`."""
    owners = (*samplers(loader), getattr(loader, "dataset", None), loader)
    return [owner for owner in owners if callable(getattr(owner, "set_epoch", None))]


def is_stock_sampler(sampler: Any) -> bool:
    """Whether it keeps nothing from one epoch to the next but its `generator` and `epoch`."""
    return is_in_memory(sampler) or (is_from_torch(type(sampler)) and not is_stateful(sampler))


def has_custom_sampler(loader: Any) -> bool:
    return not all(is_stock_sampler(sampler) for sampler in samplers(loader))


def is_known_sampler(sampler: Any) -> bool:
    """Whether we know when it draws: it is a list, or comes from torch or Accelerate."""
    kind = type(sampler)
    return (
        is_in_memory(sampler) or is_from_torch(kind) or kind.__module__ == "accelerate.data_loader"
    )


def ends_with_a_draw(sampler: Any) -> bool:
    """Whether it draws from its `generator` at its start, and once more after its last index."""
    is_random = isinstance(sampler, RandomSampler) and sampler.generator is not None
    return is_random and not _draws_throughout(sampler)


def _draws_throughout(sampler: Any) -> bool:
    if getattr(sampler, "generator", None) is None or not hasattr(sampler, "data_source"):
        return False
    return bool(sampler.replacement or sampler.num_samples > len(sampler.data_source))


def can_repeat_a_read(loader: Any) -> bool:
    """Whether it loads by index in this process, and its samplers fix an epoch's order at once."""
    is_fixed = all(is_known_sampler(one) and not _may_change(one) for one in samplers(loader))
    return is_fixed and is_indexed(loader) and not has_workers(loader)


def _may_change(sampler: Any) -> bool:
    """Whether it draws in mid-epoch, or reads from a list that the loop may edit."""
    return _draws_throughout(sampler) or type(sampler) is list or hasattr(sampler, "indices")


def users_collate(collate_fn: Any) -> Any:
    """The user's own, without our wrappers round it."""
    while package_of(type(collate_fn)) == "prefetch" and hasattr(collate_fn, "__wrapped__"):
        collate_fn = collate_fn.__wrapped__
    return collate_fn


def stacks_anew(loader: Any) -> bool:
    """Whether each batch is new memory, of which the source keeps nothing."""
    return is_stock(loader) and inspect.unwrap(loader.collate_fn) is default_collate


def may_refill(loader: Any) -> bool:
    """Whether producing a batch may write to the tensors of an earlier one."""
    if is_stock(loader):
        return not (loader.num_workers or stacks_anew(loader))
    return type(loader) not in (list, tuple)


def has_independent_iterators(loader: Any) -> bool | None:
    """Whether a second `iter()` leaves the first iterator intact. None if unknown."""
    if is_persistent(loader) or isinstance(loader, Iterator):
        return False
    if is_stock(loader) or type(loader) in (list, tuple):
        return True
    return False if is_stateful(loader) else None


def may_restart(loader: Any) -> bool:
    """Whether it is an iterator whose `__iter__` might rewind it, or might go on where it was.

    Batches that were read ahead would have to be dropped in one case and kept in the other, so none
    may be read ahead.
    """
    code = (
        getattr(type(loader).__iter__, "__code__", None) if isinstance(loader, Iterator) else None
    )
    # A function that names no attribute, global or outer variable cannot rewind anything.
    return code is not None and bool(code.co_names or code.co_freevars)


def is_one_shot(loader: Any) -> bool:
    """Whether `iter(loader)` is sure to go on where it was, as a generator does."""
    return isinstance(loader, Iterator) and not may_restart(loader)


def is_unsharded(loader: Any) -> bool:
    """Whether each process that has this loader is sure to read the whole dataset."""
    whole = (BatchSampler, RandomSampler, SequentialSampler)
    return is_indexed(loader) and all(
        is_from_torch(type(sampler)) and type(sampler).__name__ in [kind.__name__ for kind in whole]
        for sampler in samplers(loader)
    )
