"""The pipelines that the README's table leaves out, all without workers, and some to a GPU."""

import pytest

from benchmarks.pipelines import HEADLINE, PIPELINES
from benchmarks.races import against_unchanged


@pytest.mark.parametrize("name", [name for name in PIPELINES if name not in HEADLINE])
def test_with_workers(race, scratch, name):
    against_unchanged(race, name, scratch, ("optimize", "packed", "raw"))


@pytest.mark.parametrize("name", [n for n, each in PIPELINES.items() if "no workers" in each.goals])
def test_without_workers(race, scratch, name):
    against_unchanged(race, name, scratch, ("no workers",))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["training", "validation", "DINO"])
def test_to_a_gpu(race, scratch, name):
    against_unchanged(race, name, scratch, ("optimize", "packed", "raw"), "cuda")
