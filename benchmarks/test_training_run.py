"""A whole training run by the wall clock, which must end in the plain loader's weights."""

import tempfile

import pytest
import torch
from torch import nn

from benchmarks.photos import WORKERS, photo_folder, source
from benchmarks.pipelines import PIPELINES
from prefetch import optimize

EPOCHS = 5


def train(dataset, wrap):
    """The final weights of a small CNN. Starting workers and filling the cache are part of it."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(dataset.classes))),
    )
    optimizer, loader = torch.optim.AdamW(model.parameters()), wrap(source(dataset))
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.state_dict()


@pytest.fixture
def cores_left_to_the_workers():
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - WORKERS))
    yield
    torch.set_num_threads(threads)


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("cores_left_to_the_workers")
def test_a_training_run(race):
    kind, weights = photo_folder()[1], {}
    dataset = PIPELINES["beginner"].make(None, None)

    def unchanged():
        weights["unchanged"] = train(dataset, lambda loader: loader)

    def uncached():
        weights["optimize"] = train(dataset, lambda loader: optimize(loader, "cpu"))

    def cached():
        with tempfile.TemporaryDirectory() as empty:
            weights["cache"] = train(dataset, lambda loader: optimize(loader, "cpu", cache=empty))

    seconds = race(cached, optimize=uncached, unchanged=unchanged, rounds=3)
    seconds["cache"] = seconds.pop("ours")
    for name, taken in seconds.items():
        torch.testing.assert_close(weights[name], weights["unchanged"], rtol=0, atol=0)
        race.report(f"{EPOCHS} epochs of a small CNN on {len(dataset)} {kind}, {name}: s", taken)
