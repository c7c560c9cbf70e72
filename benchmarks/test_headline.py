"""The README's table: `make headline`."""

import pytest

from benchmarks.pipelines import HEADLINE
from benchmarks.races import against_unchanged


@pytest.mark.parametrize("name", HEADLINE)
def test_headline(race, scratch, name):
    against_unchanged(race, name, scratch, ("optimize", "packed", "raw"))
