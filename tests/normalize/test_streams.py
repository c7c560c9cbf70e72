"""The constants are uploaded once, and are safe on every stream."""

import pytest
import torch

from prefetch.normalize import Normalize
from prefetch.normalize.device_table import DeviceTable
from tests.normalize.reference import MEAN, STD, assert_matches, expected, images


def use_on_two_streams_then_drop(device, delay):
    module = torch.get_device_module(device)
    x = images(2, 3, 8, 8, dtype=torch.float32).to(device)
    first, second = module.Stream(device), module.Stream(device)
    normalize = Normalize(MEAN, STD)
    with module.stream(first):
        delay()
        early = normalize(x)
    with module.stream(second):
        delay()
        late = normalize(x)
    del normalize
    with module.stream(first):
        squatters = [torch.full((144,), torch.nan, device=device) for _ in range(8)]
    module.synchronize(device)
    del squatters
    return [early, late], expected(x)


def test_constants_are_complete_and_alive_on_a_second_stream(accelerator, delay):
    results, exact = use_on_two_streams_then_drop(accelerator, delay)
    for result in results:
        assert_matches(result, exact)


def test_without_the_hold_the_constants_are_recycled_early(sim, delay, monkeypatch):
    monkeypatch.setattr(DeviceTable, "hold_for_current_stream", lambda self: None)
    with sim.expect_race("freed memory reused early"):
        use_on_two_streams_then_drop(torch.device("sim:0"), delay)


def test_later_calls_neither_upload_nor_wait(sim):
    normalize = Normalize(MEAN, STD)
    batches = [images(n, 3, 4 + n, 5, channels_last=n == 2).to("sim:0") for n in (1, 2, 3)]
    normalize(batches[0])
    sim.clear_logs()
    with torch.sim.stream(torch.sim.Stream()):
        results = [normalize(x) for x in batches]
    assert (sim.copies, sim.syncs) == ([], [])
    torch.sim.synchronize()
    assert_matches(results[2], expected(batches[2]))


@pytest.mark.simulated
def test_one_normalize_serves_two_devices():
    normalize, x = Normalize(MEAN, STD), images(2, 3, 4, 4)
    for name in ("sim:1", "sim:0", "cpu", "sim:1"):
        result = normalize(x.to(name))
        assert result.device == torch.device(name)
        assert_matches(result, expected(x))
    assert torch.sim.current_device() == 0
