"""MPS is played by the meta device, behind a `.to` that refuses what MPS refuses."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from prefetch import PrefetchLoader, to_device
from prefetch.transfer import staging


class LikeMps(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[1] == torch.device("mps", 0):
            if args[0].dtype in (torch.float64, torch.complex128):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return args[0].to("meta")
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _mps(monkeypatch):
    monkeypatch.setattr("prefetch.device._count", lambda kind: 1)
    monkeypatch.setattr("prefetch.device._available", set())
    staging._warn_of_narrowing.cache_clear()
    with LikeMps():
        yield


def test_float64_becomes_float32_with_one_warning():
    source = DataLoader([{"weight": 0.5, "time": 0.1, "label": 1}] * 4, batch_size=2)
    with pytest.warns(UserWarning, match="MPS has no float64") as caught:
        batches = list(PrefetchLoader(source, "mps", keep_on_cpu="time"))
        wave = to_device(torch.ones(2, dtype=torch.complex128), "mps")
    assert len(caught) == 1 and wave.dtype == torch.complex64
    found = {name: (tensor.dtype, tensor.is_cpu) for name, tensor in batches[1].items()}
    assert found == {
        "weight": (torch.float32, False),
        "time": (torch.float64, True),
        "label": (torch.int64, False),
    }
