"""A trial load, so that `normalize_on_device` can refuse at the call and not in the loop.

It runs on a scratch copy of the dataset. Nothing rests on it: the workers check every batch.
"""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
)

from prefetch.batch.tree import Tree
from prefetch.source.generators import GLOBAL, Generators
from prefetch.vision import patches
from prefetch.vision.floats.collate import pack_images
from prefetch.vision.patching import patched
from prefetch.vision.session import Session

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_FAILED = object()


class _Unsuitable(Exception):
    """Loading a sample would take it from the user's dataset."""


def try_out(loader: DataLoader[Any]) -> None:
    """Raise the workers' error now, if a sample of each part of the dataset shows the obstacle."""
    generators, session = Generators(loader), Session("exact", strict=True)
    states = generators.get(GLOBAL)
    try:
        dataset, collate = _scratch(loader.dataset, {}), _deep_copy(loader.collate_fn, {})
        with patched(patches.NORMALIZATION, session), _kept_device_draws():
            session.tensors.begin_batch(dataset, collate)
            for batch in _batches(loader, dataset, collate):
                if batch is not _FAILED:
                    pack_images(Tree(batch), session, 1)
                session.tensors.end_batch()
    except _Unsuitable:
        pass
    finally:
        generators.set(states)


def _kept_device_draws() -> AbstractContextManager[None]:
    """Restore the generator of the default device, as `set_default_device` sends draws there."""
    device = torch.get_default_device()
    is_accelerator = device.type not in ("cpu", "meta")
    return (
        torch.random.fork_rng([device], device_type=device.type)
        if is_accelerator
        else nullcontext()
    )


def _batches(loader: DataLoader[Any], dataset: Any, collate: Any) -> Iterator[Any]:
    """Yield a batch for each part of the dataset, then one of all. Errors are left to the loop."""
    is_batched, samples = loader.batch_sampler is not None, []
    for index in _one_of_each_part(loader):
        try:
            samples.append(_load(dataset, index, is_batched))
            yield collate([samples[-1]] * 2 if is_batched else samples[-1])  # mixup needs pairs
        except Exception:
            yield _FAILED
    if is_batched and len(samples) > 1:
        try:
            yield collate(samples * 2)
        except Exception:
            yield _FAILED


def _load(dataset: Any, index: Any, is_batched: bool) -> Any:
    if isinstance(dataset, IterableDataset):
        return next(iter(dataset))
    load_all = is_batched and getattr(dataset, "__getitems__", None)
    return load_all([index])[0] if load_all else dataset[index]


def _one_of_each_part(loader: DataLoader[Any]) -> list[Any]:
    """Indices that the loader may really ask for: a subset often leaves out broken samples."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return [None]
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    indices: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        indices = range(len(dataset) if hasattr(dataset, "__len__") else 1)
    return [indices[position] for position in _first_positions(dataset, indices)]


def _first_positions(dataset: Any, indices: Any) -> list[int]:
    """Where in `indices` each part of `dataset` first comes up."""
    if not len(indices):
        return []
    if isinstance(dataset, Subset):
        return _first_positions(dataset.dataset, np.asarray(dataset.indices)[np.asarray(indices)])
    if not isinstance(dataset, ConcatDataset):
        return [0]
    indices = np.asarray(indices) % len(dataset)
    found: list[int] = []
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        start = end - len(part)  # type: ignore[arg-type]
        inside = np.flatnonzero((start <= indices) & (indices < end))
        found += inside[_first_positions(part, indices[inside] - start)].tolist()
    return found


def _scratch(dataset: Any, copies: dict[int, Any]) -> Any:
    """A copy with its own attributes, caches, generators and transforms, and the same data.

    A file that it opens on first use is thus not inherited by every worker.
    """
    if id(dataset) in copies or not _is_dataset(dataset):
        return copies.get(id(dataset), dataset)
    if isinstance(dataset, IterableDataset) and not _shows_its_state(dataset):
        raise _Unsuitable
    scratch: Any = object.__new__(_without_finalizer(dataset.__class__))
    copies[id(dataset)] = scratch
    vars(scratch).update(
        (name, _copy_attribute(name, v, copies)) for name, v in vars(dataset).items()
    )
    return scratch


def _copy_attribute(name: str, value: Any, copies: dict[int, Any]) -> Any:
    if name == "datasets" and type(value) in (list, tuple):
        return [_scratch(part, copies) for part in value]
    is_pipeline = "transform" in name or (callable(value) and hasattr(value, "transforms"))
    if is_pipeline or isinstance(value, (*_GENERATORS, Iterator)):
        return _deep_copy(value, copies)
    is_container = isinstance(value, list | dict | set | deque)
    return copy.copy(value) if is_container else _scratch(value, copies)


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    if not hasattr(value, "__self__"):  # a method's object may be the whole dataset, or a model
        with suppress(Exception):
            return copy.deepcopy(value, dict(copies))
    return value


def _is_dataset(value: Any) -> bool:
    if isinstance(value, list | tuple | dict) or not hasattr(value, "__dict__"):
        return False
    has_transform = not vars(value).keys().isdisjoint(("transform", "transforms"))
    return isinstance(value, Dataset) or (has_transform and hasattr(type(value), "__getitem__"))


def _shows_its_state(stream: IterableDataset[Any]) -> bool:
    """Whether a copy is safe to read: it has no open iterator, and no stages that count epochs."""
    attributes = vars(stream)
    is_usual = not attributes.keys().isdisjoint(("transform", "transforms", "dataset", "datasets"))
    return is_usual and not any(isinstance(value, Iterator) for value in attributes.values())


class _NoFinalizer:
    def __init_subclass__(cls) -> None:
        """Do nothing. The dataset's own might enter the copy's class in a registry."""

    def __del__(self) -> None:
        """Do nothing. The dataset's own would close files that are still in use."""


@cache
def _without_finalizer(cls: type) -> type:
    return type(cls.__name__, (_NoFinalizer, cls), {}) if hasattr(cls, "__del__") else cls
