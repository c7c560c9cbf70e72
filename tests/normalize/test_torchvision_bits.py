"""For uint8 input, every path gives the bits of `ToTensor` and then torchvision's `Normalize`."""

import itertools

import pytest
import torch

from prefetch import Normalize, PrefetchLoader
from tests.normalize import triton_stand_ins as stand_ins
from tests.normalize.reference import MEAN, STD, by_torchvision, images, statistics

interpreted = stand_ins.interpreted

SHAPES = [  # each with its `channel_dim`
    ((2, 3, 9, 31), -3),
    ((3, 9, 31), -3),
    ((2, 1, 9, 31), -3),
    ((2, 4, 5, 16), -3),
    ((2, 9, 31, 3), -1),
    ((70, 3), -1),
    ((2, 3, 2, 5, 16), 1),
    ((2, 2, 3, 5, 16), 2),
]


def paths_of_every_layout(device, dtype, shapes=SHAPES):
    paths = set()
    for (shape, dim), channels_last in itertools.product(shapes, [False, True]):
        for mean, std in (statistics(shape[dim]), (0.45, 0.225)):
            options = {"channel_dim": dim, "dtype": dtype, "channels_last": channels_last}
            normalize = Normalize(mean, std, **options)
            planar, interleaved = (
                images(*shape, channels_last=last).to(device) for last in (False, True)
            )
            for x in (planar, interleaved, planar.repeat_interleave(2, -1)[..., ::2]):
                result = normalize(x)
                wanted = by_torchvision(x, mean, std, channel_dim=dim).to(dtype)
                assert torch.equal(result.cpu(), wanted), (shape, x.stride(), normalize)
                is_last = channels_last and x.ndim > 3
                assert (result.movedim(1, -1) if is_last else result).is_contiguous()
                paths.add(normalize.path)
    return paths


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_large_batches_on_the_cpu(cpu_path, dtype):
    assert paths_of_every_layout("cpu", dtype) == {cpu_path}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_batches_on_each_device(device, dtype):
    paths = {"cpu": "NumPy (few pixels)", "cuda": "Triton kernel"}
    path = paths.get(device.type, "torch operators (no kernel for sim)")
    shapes = SHAPES[::4] if device.type == "cuda" else SHAPES  # Each layout is compiled there.
    assert paths_of_every_layout(device, dtype, shapes) == {path}


def test_triton_without_a_gpu(interpreted, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert paths_of_every_layout("cpu", torch.float32) == {"Triton kernel"}


def test_float64_is_computed_in_float64(device):
    x = images(2, 3, 16, 16)
    mean, std = (torch.tensor(each, dtype=torch.float64).view(3, 1, 1) for each in (MEAN, STD))
    result = Normalize(MEAN, STD, dtype=torch.float64)(x.to(device))
    assert torch.equal(result.cpu(), (x.double() / 255 - mean) / std)


def test_the_loader(device):
    x = images(2, 3, 16, 16)
    (batch,) = PrefetchLoader([x], device, mean=MEAN, std=STD)
    assert torch.equal(batch.cpu(), by_torchvision(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 16, 16)])
def test_a_trace_records_the_computation(shape):
    normalize, x = Normalize(MEAN, STD), images(*shape)
    traced = torch.jit.trace(lambda x: normalize(x), torch.zeros_like(x), check_trace=False)
    assert torch.equal(traced(x), by_torchvision(x))
