import pytest

from prefetch import PrefetchLoader, to_device


@pytest.fixture(params=["to_device", "loader", "thread"])
def move(request, device):
    if request.param == "to_device":
        return lambda batch, **options: to_device(batch, device, **options)

    def through_loader(batch, **options):
        background = request.param == "thread"
        (moved,) = PrefetchLoader(iter([batch]), device, background=background, **options)
        return moved

    return through_loader
