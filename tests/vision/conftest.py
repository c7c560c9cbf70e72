import os

import pytest

from prefetch.vision.cache import cache
from prefetch.vision.floats.device import NormalizeRaw
from tests.vision.pipelines import write_photos

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks a server


@pytest.fixture(scope="session")
def photo_root(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def arrivals(monkeypatch):
    """The dtype and device of each tensor that the device's step has normalized."""
    seen, floats = [], NormalizeRaw._floats

    def record(self, data, *others):
        seen.append((data.dtype, data.device))
        return floats(self, data, *others)

    monkeypatch.setattr(NormalizeRaw, "_floats", record)
    return seen


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Where this test's temporary cache goes, apart from any other job's."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(cache, "temporary_folder", lambda: str(folder))
    return folder
