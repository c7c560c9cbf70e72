import pytest

from prefetch.vision.cache import cache
from tests.vision.cache.pipelines import write_images


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where this test's temporary cache goes, apart from any other job's."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(cache, "temporary_folder", lambda: str(folder))
    return folder


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so that their timestamps are trusted."""
    monkeypatch.setattr("prefetch.vision.cache.origin.SETTLED_NS", 0)


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images")
