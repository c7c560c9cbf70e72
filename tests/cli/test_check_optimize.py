"""`prefetch check` notices a single wrong value from `optimize`, its kernels or its cache."""

import os

import numpy as np
import pytest
import torch

from prefetch import optimize
from prefetch.cli import recipes
from prefetch.cli.check import values
from prefetch.compiled import loops
from prefetch.compiled.registry import registry
from prefetch.normalize.lookup import Lookup
from prefetch.vision import kernels
from prefetch.vision.plan import Resize
from tests.cli import loaders
from tests.cli.test_check import having

CHECK = f"check --json --device cpu {loaders.option(loaders.photos)}"
OPTIMIZED = ["optimize", "cache", "your loader, optimized", "your loader, cached"]


@pytest.fixture(autouse=True)
def _one_recipe_and_no_other_checks(monkeypatch, only_checks):
    only_checks("image kernels", "table lookup", *OPTIMIZED)
    monkeypatch.setattr(values, "RECIPES", ["multi-crop"])
    monkeypatch.setattr(recipes, "LOCAL_VIEWS", 1)


def nudge(images):
    """Changes the last bit of the last value."""
    bits = images.view({2: torch.int16, 4: torch.int32}[images.itemsize])
    bits[(-1,) * images.ndim] ^= 1
    return images


def failures(result):
    assert result.status == 1
    return {name: result.named("checks")[name]["detail"] for name in having("failed", result)}


def test_a_wrong_bit_from_the_lookup(prefetch, monkeypatch):
    look_up = Lookup.__call__
    monkeypatch.setattr(Lookup, "__call__", lambda *args, **kw: nudge(look_up(*args, **kw)))
    assert list(failures(prefetch(CHECK))) == ["table lookup", *OPTIMIZED]


def test_a_wrong_pixel_from_a_kernel_that_passed_its_probe(prefetch, monkeypatch):
    if isinstance(resize := kernels.find(Resize), str):
        pytest.skip(resize)

    def wrong(pixels, operation):
        result = np.array(resize(pixels, operation))
        result[0, result.shape[1] // 2, result.shape[2] // 2] ^= 1
        return result

    monkeypatch.setitem(registry, Resize, wrong)
    assert list(failures(prefetch(CHECK))) == OPTIMIZED


def spoil_if(monkeypatch, condition):
    def spoil(batch):
        nudge((batch["multi-crop"][0][-1]) if isinstance(batch, dict) else batch[0])
        return batch

    def spoiled(loader, device, **options):
        transform = spoil if condition(loader, options.get("cache")) else None
        return optimize(loader, device, transform=transform, **options)

    monkeypatch.setattr(values, "optimize", spoiled)


def test_a_fault_that_needs_workers(prefetch, monkeypatch):
    spoil_if(monkeypatch, lambda loader, cache: loader.num_workers)
    assert failures(prefetch(CHECK)) == {
        "optimize": "with a worker, batch 0.multi-crop.0.2 has other values",
        "cache": "with a worker, as the cache fills, batch 0.multi-crop.0.2 has other values",
    }


def test_a_fault_that_needs_a_filled_cache(prefetch, monkeypatch):
    spoil_if(monkeypatch, lambda loader, cache: cache and os.listdir(cache))
    assert failures(prefetch(CHECK)) == {
        "cache": "without workers, from the cache, batch 0.multi-crop.0.2 has other values",
        "your loader, cached": "from the cache, batch 0.0 has other values",
    }


def test_a_kernel_that_fails_its_probe_is_named_and_the_batches_stay_right(prefetch, monkeypatch):
    if isinstance(reason := kernels.find(Resize), str):
        pytest.skip(reason)
    monkeypatch.setitem(loops.KERNELS, Resize, loops.KERNELS[Resize]._replace(probe=lambda: False))
    monkeypatch.delitem(registry, Resize)
    result = prefetch(CHECK)
    assert result.status == 0 and set(OPTIMIZED) <= set(having("passed", result))
    found = result.named("checks")["image kernels"]
    assert found["status"] == "skipped" and "Resize: the kernel's result differs" in found["detail"]
    assert "differs" in result.document["paths"]["kernels"]
