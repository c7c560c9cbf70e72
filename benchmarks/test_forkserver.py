"""How soon a later epoch gives its first batch, when its new workers come from a fork server."""

import multiprocessing

import pytest
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.photos import TRAINING, photo_folder
from prefetch import enable, optimize

pytestmark = pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs forkserver"
)


def test_a_later_epochs_start(race):
    """The round of warm-up is the first epoch. Each round also stops the workers again."""
    dataset = ImageFolder(photo_folder()[0], TRAINING)
    plain = DataLoader(dataset, 8, num_workers=2, multiprocessing_context="forkserver")

    def start_optimized():
        with optimize(plain, "cpu") as loader:
            next(iter(loader))

    def start_enabled():
        with enable():
            next(iter(plain))

    seconds = race(start_optimized, rounds=3, enable=start_enabled, plain=lambda: next(iter(plain)))
    race.report("Forkserver, a later epoch's start, plain: seconds", seconds["plain"])
    for name, taken in (("optimize", seconds["ours"]), ("enable", seconds["enable"])):
        title = f"Forkserver, a later epoch's start, {name}"
        race.report(f"{title}: seconds", taken)
        race.report(f"{title}: x plain", taken / seconds["plain"], at_most=0.25)
