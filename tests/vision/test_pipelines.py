"""What people have gives the plain loader's batches, and crosses as uint8 where it can."""

import itertools
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from prefetch import PrefetchLoader, optimize
from prefetch.source.prospects import could_help
from tests.vision.datasets import assert_equal, seeded_epoch
from tests.vision.pipelines import PIPELINES, Everything, OwnFiles, training

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def loader_for(name, root, workers=0):
    dataset, collate, uint8 = PIPELINES[name](root)
    shuffle = not isinstance(dataset, IterableDataset) and uint8 != 0
    return DataLoader(dataset, 4, shuffle, num_workers=workers, collate_fn=collate), uint8


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", PIPELINES)
def test_each_pipeline(name, workers, photo_root, device, arrivals):
    expected = seeded_epoch(loader_for(name, photo_root, workers)[0])
    loader, uint8 = loader_for(name, photo_root, workers)
    assert could_help(loader)
    ours = optimize(loader, device)
    assert_equal(seeded_epoch(ours), expected)
    assert arrivals == [(torch.uint8, device)] * uint8 * len(expected)
    assert ours.stats.paths["normalization"].startswith("on: uint8" if uint8 else "off: ")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_all_pipelines_in_a_new_interpreter(method, photo_root, arrivals):
    if sys.platform != "linux":
        pytest.skip("compares with forked workers")

    def build(method):
        return DataLoader(
            Everything(photo_root), None, num_workers=1, multiprocessing_context=method
        )

    loader = build(method)
    ours = optimize(loader, "cpu")
    assert_equal(seeded_epoch(ours), seeded_epoch(build("fork")))
    assert len(arrivals) == sum(pipeline.uint8 for pipeline in loader.dataset.pipelines.values())
    assert ours.stats.paths["decode"].startswith("on")


def test_a_transform_in_a_closure(photo_root, arrivals):
    transform = training()
    loader = DataLoader(OwnFiles(photo_root, lambda image: transform(image)), 4)
    assert_equal(seeded_epoch(optimize(loader, "cpu")), seeded_epoch(loader))
    assert len(arrivals) == 2


@pytest.mark.parametrize(("name", "workers"), [("erasing", 0), ("erasing", 2), ("webdataset", 0)])
def test_resume_goes_on_as_the_plain_wrap_does(name, workers, photo_root):
    def rest_after_a_restart(wrap):
        first, second = (wrap(loader_for(name, photo_root, workers)[0], "cpu") for _ in range(2))
        torch.manual_seed(0)
        list(itertools.islice(first, 1))
        second.load_state_dict(first.state_dict())
        return seeded_epoch(second)

    expected = rest_after_a_restart(PrefetchLoader)
    assert len(expected) == 1
    assert_equal(rest_after_a_restart(optimize), expected)
