"""`RandomErasing` against timm's, which loops over the images and writes into its input."""

import pytest
import torch

from prefetch.augment import RandomErasing

timm = pytest.importorskip("timm.data.random_erasing")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize(("value", "mode"), [(0, "const"), ("random", "pixel")])
def test_erasing(race, device, side, value, mode):
    x = torch.randn(256, 3, side, side, device=device)
    calls = 20 if device == "cuda" else 1

    def repeated(erase):
        def run():
            for _ in range(calls):
                erase(x)
            torch.get_device_module(device).synchronize()

        return run

    seconds = race(
        repeated(RandomErasing(0.5, value=value)),
        inplace=repeated(RandomErasing(0.5, value=value, inplace=True)),
        timm=repeated(timm.RandomErasing(0.5, mode=mode, device=device)),
    )
    name = f"Erasing 256x3x{side}x{side} on {device}, {mode}"
    race.report(f"{name}: ms", 1e3 * seconds["ours"] / calls)
    target = 5 if device == "cuda" else None
    race.report(f"{name}: x timm", seconds["timm"] / seconds["ours"], at_least=target)
    race.report(f"{name}, in place as timm's is: x timm", seconds["timm"] / seconds["inplace"])
