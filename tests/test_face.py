"""The wrapper stands in for the loader: its methods, its attributes and its type."""

import copy
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import prefetch
from prefetch import PrefetchLoader
from tests.support import filled, numbered_loader


class Chained:
    def __init__(self, count=4):
        self.count = count

    def __iter__(self):
        return iter([filled(255)] * self.count)

    def with_epoch(self, count):
        self.count = count
        return self

    def halved(self):
        return Chained(self.count // 2)

    def describe(self):
        return f"{self.count} batches"


def maxima(loader):
    return [batch.max().item() for batch in loader]


def test_a_method_that_returns_the_loader_returns_the_wrapper():
    loader = PrefetchLoader(Chained(), "cpu", mean=0.5, std=0.5)
    assert loader.with_epoch(3) is loader and maxima(loader) == [1] * 3
    assert loader.describe() == "3 batches"


def test_a_method_that_returns_another_such_loader_keeps_the_options():
    loader = PrefetchLoader(Chained(), "cpu", mean=0.5, std=0.5)
    assert maxima(loader.halved()) == [1] * 2 and maxima(loader) == [1] * 4


def test_a_subclass_keeps_its_own_attributes():
    class Counting(PrefetchLoader):
        def __init__(self, loader):
            self.early = 1
            super().__init__(loader, "cpu")
            self.epochs = 0

    source = numbered_loader()
    first, second = Counting(source), Counting(source)
    first.epochs += 1
    first.early += 1
    assert (first.epochs, second.epochs, first.early) == (1, 0, 2)
    assert not hasattr(source, "epochs") and not hasattr(source, "early")
    first.collate_fn = len
    assert source.collate_fn is len


def test_new_attributes_reach_the_loader_and_can_be_deleted():
    source = numbered_loader()
    loader = PrefetchLoader(source, "cpu")
    loader.name, loader.seed = "train", 7
    assert (source.name, source.seed, loader.seed) == ("train", 7, 7)
    del loader.name
    assert not hasattr(source, "name")


def test_options_can_be_read():
    loader = PrefetchLoader(numbered_loader(), "cpu", depth=3, mean=0.5, seed=4)
    assert (loader.depth, loader.mean, loader.seed, loader.transform) == (3, 0.5, 4, None)
    assert copy.copy(loader).seed == 4
    with pytest.raises(AttributeError, match="seed is fixed"):
        loader.seed = 5


def test_it_is_generic_and_the_returned_types_are_exported():
    source = numbered_loader()
    loader = PrefetchLoader[list[torch.Tensor]](source, "cpu")
    assert len(list(loader)) == 6 and not hasattr(source, "__orig_class__")
    stats = loader.stats
    returned = stats, stats.total, stats.gather(), prefetch.to_cpu_async([])
    assert all(getattr(prefetch, type(value).__name__) is type(value) for value in returned)


@pytest.mark.parametrize(
    "batch",
    [
        lambda a, b, label: (a, b, label),
        lambda a, b, label: {"image": a, "other": {"view": b}, "label": label},
    ],
)
def test_a_raw_sibling_of_the_images_is_reported_once(batch, device):
    source = [batch(filled(1), filled(2), torch.arange(4))] * 3
    loader = PrefetchLoader(source, device, mean=0.5)
    with pytest.warns(UserWarning, match="same shape and dtype.*images=") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "options",
    [{"mean": 0.5, "images": 0}, {"mean": 0.5, "keep_on_cpu": 1}, {"channels_last": True}],
)
def test_a_sibling_that_was_provided_for_is_not(options):
    with warnings.catch_warnings(action="error"):
        assert len(list(PrefetchLoader([(filled(1), filled(2))], "cpu", **options))) == 1


def test_images_that_another_prefetcher_has_normalized_are_noticed(device):
    inner = PrefetchLoader([filled(0)] * 3, device, mean=0.5, std=0.25)
    with pytest.warns(UserWarning, match="already normalized") as caught:
        list(PrefetchLoader(inner, device, mean=0.5, std=0.25))
    assert len(caught) == 1


def test_each_structure_finds_its_own_images(device):
    """Fields are located once for each structure, so a change must be noticed."""
    raw, label = filled(255), torch.arange(4)
    source = [
        {"image": raw, "label": label},
        {"label": label, "image": raw},
        {"image": [raw, raw], "label": label},
        {"extra": {"n": label}, "image": raw, "label": label},
        {"extra": {"n": None}, "image": raw, "label": label},
    ]
    for batch in PrefetchLoader(source, device, mean=0.5, std=0.5):
        images = batch["image"] if isinstance(batch["image"], list) else [batch["image"]]
        assert maxima(images) == [1] * len(images) and batch["label"].tolist() == [0, 1, 2, 3]
    ambiguous = [{"image": raw, "text": "a"}, {"image": raw, "input": "a"}]
    with pytest.raises(ValueError, match="both image and input"):
        list(PrefetchLoader(ambiguous, device, mean=0.5))


@pytest.mark.parametrize("background", [False, True])
def test_the_defensive_copy_keeps_attributes_and_leaves(background):
    weight = torch.ones(3, requires_grad=True)
    weight.note = "mine"
    source = DataLoader([0], collate_fn=lambda _: weight)
    (batch,) = PrefetchLoader(source, "cpu", background=background)
    assert batch.is_leaf and batch.requires_grad and batch.note == "mine"
    torch.autograd.grad((batch * 5).sum(), batch)
    assert weight.grad is None
    for _ in range(2):
        (batch * 2).sum().backward()
    assert batch.grad.tolist() == weight.grad.tolist() == [4, 4, 4]
