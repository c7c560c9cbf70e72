"""Which samples the probe loads, and from what, so that the user's dataset is left as it was."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, SubsetRandomSampler

from prefetch.offload.obstacles import refusal
from prefetch.offload.twin import is_dataset, twin

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def one_of_each_part(loader: DataLoader[Any]) -> list[Any]:
    """Indices that the loader may really ask for: a subset often leaves out broken samples."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return [None]
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    indices: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        indices = range(len(dataset) if hasattr(dataset, "__len__") else 1)
    return [indices[position] for position in _firsts(dataset, indices)]


def _firsts(dataset: Any, indices: Any) -> list[int]:
    """Where in `indices` each part of `dataset` first comes up."""
    if not len(indices):
        return []
    if isinstance(dataset, Subset):
        return _firsts(dataset.dataset, np.asarray(dataset.indices)[np.asarray(indices)])
    if not isinstance(dataset, ConcatDataset):
        return [0]
    indices = np.asarray(indices) % len(dataset)
    found: list[int] = []
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        start = end - len(part)  # type: ignore[arg-type]
        inside = np.flatnonzero((start <= indices) & (indices < end))
        found += inside[_firsts(part, indices[inside] - start)].tolist()
    return found


def scratch(dataset: Any, copies: dict[int, Any] | None = None) -> Any:
    """A twin with its own attributes, caches, generators and transforms, and the same data.

    A file that it opens on first use is thus not inherited by every worker.
    """
    copies = {} if copies is None else copies
    if id(dataset) in copies or not is_dataset(dataset):
        return copies.get(id(dataset), dataset)
    attributes: dict[str, Any] = {}
    copies[id(dataset)] = twin(dataset, attributes)
    for name, value in vars(dataset).items():
        if isinstance(dataset, IterableDataset) and isinstance(value, Iterator):
            raise ValueError(refusal(f"checking a sample would use it up from the stream .{name}"))
        attributes[name] = _own(name, value, copies)
    return copies[id(dataset)]


def _own(name: str, value: Any, copies: dict[int, Any]) -> Any:
    if name == "datasets" and type(value) in (list, tuple):
        return [scratch(part, copies) for part in value]
    if "transform" in name or isinstance(value, (*_GENERATORS, Iterator)):
        # What cannot be copied is shared. If that changes the second load, the probe says so.
        with suppress(Exception):
            return copy.deepcopy(value, dict(copies))
    is_container = isinstance(value, list | dict | set | deque)
    return copy.copy(value) if is_container else scratch(value, copies)
