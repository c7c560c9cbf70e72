from contextlib import suppress

import pytest

from tests.vision.cache.pipelines import write_images

# A library that a sample imports is patched only from the next batch on, which changes the counts.
with suppress(ImportError):
    import cv2  # noqa: F401


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so that their timestamps are trusted."""
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", 0)


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images")
