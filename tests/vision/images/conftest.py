import pytest

from prefetch.vision.cache import open_cache


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "cache", "1GB")


@pytest.fixture(params=["no cache", "cache"])
def any_cache(request):
    return request.getfixturevalue("cache") if request.param == "cache" else None


@pytest.fixture
def write(tmp_path):
    def write(data, name="photo.jpg"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return write
