"""`Normalize`, against the three passes of timm's loader: cast, subtract, divide."""

import itertools

import pytest
import torch

from prefetch.compiled.registry import registry
from prefetch.normalize import Normalize
from tests import dry_cuda

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

each_layout_pair = pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(LAYOUTS, repeat=2))
)


def images(layout, device):
    x = torch.randint(256, (256, 3, 224, 224), dtype=torch.uint8, device=device)
    return x.contiguous(memory_format=LAYOUTS[layout])


def three_passes(layout, dtype, device):
    """The cast also changes the layout, so that costs the rival no pass of its own."""
    mean, std = ((255 * torch.tensor(s)).view(1, 3, 1, 1).to(device, dtype) for s in (MEAN, STD))
    return lambda x: x.to(dtype, memory_format=LAYOUTS[layout]).sub_(mean).div_(std)


def replay(work, inputs):
    """Replays `work` on each input from a CUDA graph, which leaves Python's time out."""
    work(inputs[0])
    if dry_cuda.active():  # a rehearsal, which has no graphs
        return lambda: work(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for x in inputs:
            work(x)

    def run():
        graph.replay()
        torch.cuda.synchronize()

    return run


@pytest.fixture(params=["kernel", "NumPy"])
def cpu_path(request, monkeypatch):
    """NumPy serves until the kernel is compiled, and where it cannot be."""
    if request.param == "NumPy":
        monkeypatch.setitem(registry, "lookup", "switched off")
    return request.param


@each_layout_pair
def test_cpu(race, cpu_path, source, target):
    x = images(source, "cpu")
    normalize = Normalize(MEAN, STD, channels_last=target == "NHWC")
    rival = three_passes(target, torch.float32, "cpu")
    torch.testing.assert_close(normalize(x[:8]), rival(x[:8]))

    seconds = race(lambda: normalize(x), three_passes=lambda: rival(x))
    name = f"Normalize on the CPU, {cpu_path}, {source} to {target}"
    race.report(f"{name}: ms", 1e3 * seconds["ours"])
    race.report(f"{name}: x three passes", seconds["three_passes"] / seconds["ours"], at_least=3)


def test_a_small_batch_on_the_cpu(race, cpu_path):
    """It fits the cache, so the three passes lose nothing there."""
    x, calls = torch.randint(256, (128, 3, 32, 32), dtype=torch.uint8), 200
    normalize, rival = Normalize(MEAN, STD), three_passes("NCHW", torch.float32, "cpu")

    def repeated(work):
        return lambda: [work(x) is None for _ in range(calls)]

    seconds = race(repeated(normalize), three_passes=repeated(rival))
    name = f"Normalize 128x3x32x32 on the CPU, {cpu_path}"
    race.report(f"{name}: ms", 1e3 * seconds["ours"] / calls)
    race.report(f"{name}: x three passes", seconds["three_passes"] / seconds["ours"])


@pytest.mark.gpu
@each_layout_pair
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_kernel(race, source, target, dtype):
    # Several batches in turn, so that none is still in the L2 cache when it comes up again.
    batches = [images(source, "cuda") for _ in range(8)] * 8
    normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=target == "NHWC")
    rival = three_passes(target, dtype, "cuda")
    torch.testing.assert_close(normalize(batches[0]), rival(batches[0]), atol=0.05, rtol=0)
    assert normalize.path == "Triton kernel"
    copy_from, copy_to = torch.zeros(2, 2**28, dtype=torch.uint8, device="cuda")

    seconds = race(
        replay(normalize, batches),
        three_passes=replay(rival, batches),
        copy=replay(copy_to.copy_, [copy_from] * len(batches)),
    )
    ours = batches[0].numel() * (1 + dtype.itemsize) * len(batches) / seconds["ours"]
    copy = 2 * copy_from.numel() * len(batches) / seconds["copy"]
    name = f"Normalize kernel, {source} to {target} {str(dtype).removeprefix('torch.')}"
    race.report(f"{name}: GB/s", ours / 1e9)
    race.report(f"{name}: share of device-to-device bandwidth", ours / copy, at_least=0.85)
    # By bytes moved, the most is 11/3 in bfloat16 and 21/5 in float32.
    race.report(f"{name}: x three passes", seconds["three_passes"] / seconds["ours"], at_least=3)
