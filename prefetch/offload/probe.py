"""Finding the plan: a sample of each part of the dataset, loaded both ways and compared."""

import gc
import weakref
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from prefetch.batch import naming
from prefetch.batch.tree import Tree
from prefetch.engine.checkpoint.generators import GLOBAL, Generators
from prefetch.normalize import Normalize
from prefetch.offload.dataset import Plan, load
from prefetch.offload.deferred import Deferred, Normalization
from prefetch.offload.obstacles import deferring, refusal
from prefetch.offload.sampling import one_of_each_part, scratch


def find_plan(loader: DataLoader[Any]) -> Plan | None:
    """None if there is no sample."""
    generators = Generators(loader)
    states = generators.get(GLOBAL)
    plan = None
    try:
        usual, deferred = scratch(loader.dataset), scratch(loader.dataset)
        for index in one_of_each_part(loader):
            generators.set(states)
            try:
                expected = _load(loader, usual, index)
            except Exception as error:
                error.add_note(refusal("this sample failed to load in the main process"))
                raise
            if not expected:
                continue
            generators.set(states)
            with deferring():
                samples = _load(loader, deferred, index)
            plan = plan or Plan.for_sample(samples[0] if samples else None)
            _compare(plan, expected[0], _take_raw(plan, samples))
    finally:
        generators.set(states)
    return plan


def _load(loader: DataLoader[Any], dataset: Any, index: Any) -> list[Any]:
    if isinstance(dataset, IterableDataset):
        return list(islice(dataset, 1))
    return [dataset[index]] if loader.batch_sampler is None else list(load(dataset, [index]))


def _take_raw(plan: Plan, samples: list[Any]) -> Any:
    images = [weakref.ref(leaf) for leaf in Tree(samples).leaves if isinstance(leaf, Deferred)]
    raw = plan.raw(samples.pop() if samples else None)
    if any(image() is not None for image in images):
        gc.collect()
    if any(image() is not None for image in images):
        raise ValueError(refusal("the dataset keeps its normalized images, as a cache does"))
    return raw


def _compare(plan: Plan, expected: Any, raw: Any) -> None:
    theirs, ours = _contents(expected), _contents(raw)
    for name in theirs | ours:
        got, tolerance = ours.get(name), 0.0
        if name in plan.fields:
            got = Normalize(**plan.normalization.options())(ours[name])
            tolerance = _rounding(plan.normalization)
        if not _is_close(got, theirs.get(name), tolerance):
            raise ValueError(
                refusal(
                    f"{f'field {name!r}' if name else 'the image'} differs when a sample is loaded "
                    "both ways. The dataset does more than its transform shows, or draws from a "
                    "random generator that cannot be restored"
                )
            )


def _contents(sample: Any) -> dict[str, Any]:
    """By field, its tensors, numbers and strings, and the type of everything else."""
    tree, contents = Tree(sample), {}
    for name, field in naming.walk(naming.whole(tree)):
        value = tree.leaves[field.child] if isinstance(field.child, int) else field.value
        contents[name] = value if isinstance(value, Tensor | Number | str) else type(value)
    return contents


def _rounding(normalization: Normalization) -> float:
    """Torchvision rounds after each step, and a small std magnifies that."""
    mean, std, max_value, dtype = normalization
    span = (255 / max_value + np.abs(mean).max()) / np.abs(std).min()
    return float(4 * torch.finfo(dtype).eps * span)


def _is_close(got: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(expected, Tensor | float | np.floating):
        return type(got) is type(expected) and bool(got == expected)
    try:
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True
