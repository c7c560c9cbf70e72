"""Moving a detection batch, which is many small tensors."""

import gc

import pytest
import torch

from prefetch import to_device

CALLS = 200


def targets(count):
    return [
        {
            "boxes": torch.rand(1 + index % 12, 4),
            "labels": torch.randint(80, (1 + index % 12,)),
            "id": torch.tensor(index),
            "path": f"images/{index}.jpg",
        }
        for index in range(count)
    ]


def repeated(move, calls=CALLS, device="cpu"):
    def run():
        for _ in range(calls):
            move()
        torch.get_device_module(device).synchronize()

    return run


def test_to_the_cpu(race):
    send_to_device = pytest.importorskip("accelerate.utils").send_to_device
    batch, cpu = targets(32), torch.device("cpu")
    seconds = race(
        repeated(lambda: to_device(batch, cpu)),
        accelerate=repeated(lambda: send_to_device(batch, cpu)),
    )
    name = "to_device, 32 dicts, CPU"
    race.report(f"{name}: µs", 1e6 * seconds["ours"] / CALLS)
    race.report(f"{name}: x Accelerate", seconds["accelerate"] / seconds["ours"], at_least=2)


@pytest.mark.gpu
def test_to_a_gpu(race):
    def one_by_one(batch, move):
        return [
            {key: move(value) if torch.is_tensor(value) else value for key, value in target.items()}
            for target in batch
        ]

    def copy(tensor):
        return tensor.cuda(non_blocking=True)

    batch = targets(32)
    pinned = one_by_one(batch, torch.Tensor.pin_memory)
    seconds = race(
        repeated(lambda: to_device(batch, "cuda"), device="cuda"),
        each=repeated(lambda: one_by_one(batch, copy), device="cuda"),
        each_pinned=repeated(lambda: one_by_one(pinned, copy), device="cuda"),
    )
    name = "to_device, 32 dicts, GPU"
    race.report(f"{name}: µs", 1e6 * seconds["ours"] / CALLS)
    speed_up = seconds["each"] / seconds["ours"]
    race.report(f"{name}: x a copy for each tensor", speed_up, at_least=1.5)
    race.report(f"{name}: x the same, pinned beforehand", seconds["each_pinned"] / seconds["ours"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("collector", ["on", "off"])
def test_time_grows_linearly(race, device, collector, request):
    if collector == "off":
        gc.disable()
        request.addfinalizer(gc.enable)
    few, many = targets(25), targets(2500)  # of four leaves each
    seconds = race(
        repeated(lambda: to_device(many, device), 20, device),
        few=repeated(lambda: to_device(few, device), 2000, device),
    )
    name = f"to_device, {device}, collector {collector}: time for a leaf of 10,000 over one of 100"
    race.report(name, seconds["ours"] / seconds["few"], at_most=1.5)
