import math

import pytest

from prefetch.vision.cache import open_cache


@pytest.fixture
def cache(tmp_path):
    """It takes the files that the test then writes for old ones, and not for downloads."""
    cache = open_cache(tmp_path / "cache", "1GB")
    cache._opened = math.inf
    return cache


@pytest.fixture(params=["no cache", "cache"])
def any_cache(request):
    return request.getfixturevalue("cache") if request.param == "cache" else None


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so that a cache hit reads nothing of them."""
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)


@pytest.fixture
def write(tmp_path):
    def write(data, name="photo.jpg"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write
