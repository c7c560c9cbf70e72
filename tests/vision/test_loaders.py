"""Loaders other than a plain DataLoader."""

import pickle
import random
from functools import partial
from itertools import islice, product

import numpy as np
import pytest
import torch
from timm.data import FastCollateMixup, create_loader
from timm.data.dataset import AugMixDataset
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import CenterCrop

from prefetch import optimize
from prefetch.source.generators import DEVICE, Generators
from prefetch.source.prospects import could_help
from tests.resume.test_programs import seed_all
from tests.support import run_python
from tests.vision.datasets import Pictures, assert_equal, seeded_epoch, stateful_loader, usual
from tests.vision.pipelines import folder, shards, training

CPU = torch.device("cpu")
RECIPE = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.6}


def timm_loader(root, workers=0, mixup=None, splits=0, device=CPU, **options):
    dataset = folder(root, None)
    collate = mixup and FastCollateMixup(cutmix_alpha=1.0, mode=mixup, num_classes=2)
    return create_loader(
        AugMixDataset(dataset, splits) if splits else dataset,
        (3, 40, 40),
        4,
        num_workers=workers,
        collate_fn=collate,
        num_aug_splits=splits,
        device=device,
        **options,
    )


TIMM_OPTIONS = [
    {},
    RECIPE | {"re_mode": "pixel", "re_count": 2},
    RECIPE | {"mixup": "batch"},
    RECIPE | {"splits": 2, "re_split": True},
    RECIPE | {"use_prefetcher": False},
    {"use_multi_epochs_loader": True},
]


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        *product((0, 1), TIMM_OPTIONS),
        (0, {"mean": (0.5, 0.4, 0.3), "std": (0.5, 0.5, 0.5), "img_dtype": torch.float64}),
        *((0, RECIPE | {"mixup": mode}) for mode in ("pair", "elem", "half")),
    ],
    ids=str,
)
def test_timms_loader(photo_root, workers, options):
    theirs = timm_loader(photo_root, workers, **options)
    ours = optimize(timm_loader(photo_root, workers, **options), "cpu")
    for seed in range(3):
        assert_equal(seeded_epoch(ours, seed), seeded_epoch(theirs, seed))
    assert ours.stats.paths["normalization"].startswith("on: uint8")
    assert ours.stats.paths["decode"].startswith("on") and could_help(theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_draws_and_breaks_sees_timms_order(photo_root, workers):
    def run(loader):
        seeded_epoch(())
        steps = (islice(loader, count) for count in (1, 3))
        return [(images, torch.rand(1), random.random()) for step in steps for images, _ in step]

    options = RECIPE | {"re_prob": 1, "re_mode": "pixel"}
    ours = optimize(timm_loader(photo_root, workers, **options), "cpu")
    assert_equal(run(ours), run(timm_loader(photo_root, workers, **options)))


@pytest.mark.parametrize("count", [1, 2, None])
@pytest.mark.parametrize("workers", [0, 1])
def test_timms_loader_resumes_with_the_draws_of_its_next_batch(photo_root, workers, count, device):
    def build(seed):
        seed_all(seed)
        options = RECIPE | {"re_prob": 1, "re_mode": "pixel"}
        source = timm_loader(photo_root, workers, "batch", device=device, **options)
        rng, steps = random.Random(seed), source.dataset.transform.transforms
        steps.insert(0, lambda image: image.rotate(rng.randrange(90)))
        return optimize(source)

    def steps(batches):
        return [(images, torch.rand(1, device=device), random.random()) for images, _ in batches]

    generators, batches = Generators(device=device), iter(loader := build(0))
    assert steps(islice(batches, count or len(loader)))
    state, devices = loader.state_dict(), generators.get([DEVICE])
    rest = steps(batches) + steps(loader)
    (resumed := build(1)).load_state_dict(state)
    generators.set(devices)
    assert_equal(steps(resumed) + steps(resumed), rest)


@pytest.mark.parametrize("stop", [1, 2])
def test_a_transform_over_timms_loader_draws_when_its_batch_is_due(photo_root, stop, device):
    def mix(batch):
        return batch[0] * np.random.rand()

    def build(wrap):
        seed_all(0)
        return wrap(timm_loader(photo_root, 1, device=device, **RECIPE))

    def steps(batches):
        return [(images, np.random.rand()) for images in batches]

    expected = steps(map(mix, build(optimize)))
    seen = steps(islice(loader := build(partial(optimize, transform=mix)), stop))
    state = loader.state_dict()
    (resumed := build(partial(optimize, transform=mix))).load_state_dict(state)
    assert_equal(seen + steps(resumed), expected)


def test_timms_loader_on_an_accelerator(photo_root, accelerator):
    ours = optimize(timm_loader(photo_root, 1, "batch", **RECIPE), accelerator)
    assert_equal(seeded_epoch(ours), seeded_epoch(timm_loader(photo_root, 1, "batch", **RECIPE)))
    assert ours.stats.paths["normalization"].startswith("on: uint8")
    assert next(iter(ours))[0].device == accelerator


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_timms_values_on_its_own_device(photo_root, device, dtype):
    options = {"img_dtype": dtype, "device": device}
    ours = optimize(timm_loader(photo_root, **options))
    assert_equal(seeded_epoch(ours), seeded_epoch(timm_loader(photo_root, **options)))
    assert ours.stats.paths["normalization"].startswith("on: uint8")


@pytest.mark.parametrize("change", ["floats", "one mean", "a mean for each pixel"])
def test_timms_loader_with_what_no_table_can_hold(photo_root, change):
    def build():
        loader = timm_loader(photo_root)
        if change == "floats":
            collate = loader.loader.collate_fn
            loader.loader.collate_fn = lambda samples: (collate(samples)[0] / 3, torch.zeros(1))
        elif change == "one mean":
            loader.mean = torch.tensor(9.5)
        else:
            loader.mean = torch.arange(4800.0).view(3, 40, 40)
        return loader

    assert_equal(seeded_epoch(optimize(build())), seeded_epoch(build()))


def test_timms_device_and_dtype_are_the_default(photo_root, device):
    loader = timm_loader(photo_root, img_dtype=torch.bfloat16, device=device)
    images, _ = next(iter(optimize(loader, channels_last=True)))
    assert (images.device, images.dtype) == (device, torch.bfloat16)
    assert images.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("workers", [0, 1])
def test_writes_to_timms_loader_are_followed(photo_root, workers):
    theirs, ours = (timm_loader(photo_root, workers, "batch", **RECIPE) for _ in range(2))
    ours = optimize(ours, "cpu")
    for loader in (ours, theirs):
        seeded_epoch(loader)
        assert loader.mixup_enabled
        loader.mixup_enabled, loader.mean, loader.random_erasing = False, loader.mean * 0, None
    batches = seeded_epoch(ours)
    assert_equal(batches, seeded_epoch(theirs))
    assert not ours.mixup_enabled and all(targets.amax(1).min() > 0.9 for _, targets in batches)
    for loader in (ours, theirs):
        loader.std.mul_(2)
    assert_equal(seeded_epoch(ours), seeded_epoch(theirs))


def web_loader(*arguments, **options):
    return pytest.importorskip("webdataset").WebLoader(*arguments, **options)


WEB_LOADERS = {
    "samples": lambda data, **options: web_loader(data, batch_size=4, **options),
    "batches": lambda data, **options: web_loader(data.batched(4), batch_size=None, **options),
    "shuffled again": lambda data, **options: (
        WEB_LOADERS["batches"](data, **options).unbatched().shuffle(4, seed=1).batched(2)
    ),
    "with an epoch": lambda data, **options: WEB_LOADERS["batches"](data, **options).with_epoch(3),
    "mapped": lambda data, **options: WEB_LOADERS["batches"](data, **options).map_tuple(
        lambda images: images.cumsum(-1)
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", WEB_LOADERS)
def test_web_loader(photo_root, name, workers, device, arrivals):
    theirs, loader = (WEB_LOADERS[name](shards(photo_root), num_workers=workers) for _ in range(2))
    stages = list(loader.pipeline)
    ours = optimize(loader, device)
    expected = seeded_epoch(theirs)
    assert_equal([batch[0] for batch in seeded_epoch(ours)], [batch[0] for batch in expected])
    assert len(arrivals) == (0 if name == "mapped" else len(expected))
    assert ours.stats.paths["normalization"].startswith("off" if name == "mapped" else "on")
    assert loader.pipeline == stages and could_help(loader)


def test_a_web_loader_that_changes_too_late(photo_root):
    ours = optimize(WEB_LOADERS["samples"](shards(photo_root)), "cpu")
    ours.with_epoch(1)
    with pytest.raises(RuntimeError, match="Finish building it first"):
        next(iter(ours))


class Named(DataLoader):
    name = "mine"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Named, stateful_loader])
def test_subclasses_that_iterate_as_torch_does(photo_root, kind, workers, arrivals):
    def build():
        return kind(folder(photo_root, training()), 4, num_workers=workers)

    ours = optimize(build(), "cpu")
    assert_equal(seeded_epoch(ours), seeded_epoch(build()))
    assert len(arrivals) == 2
    assert ours.stats.paths["shared_buffers"].startswith("on" if workers else "off")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes(photo_root, workers):
    def build():
        loader = stateful_loader(
            folder(photo_root, usual(CenterCrop(40))), 2, True, num_workers=workers
        )
        return optimize(loader, "cpu")

    first, second = build(), build()
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), list(batches)
    second.load_state_dict(state)
    assert len(rest) == 3
    assert_equal(list(second), rest)


class Doubling(DataLoader):
    def __iter__(self):
        return ([images * 2, labels] for images, labels in super().__iter__())


@pytest.mark.parametrize(
    "loader",
    [
        [["some", "text"], ["and", "more"]],
        Doubling(Pictures(), 4),
        DataLoader(["a", "b", "c"], 2),
        DataLoader(TensorDataset(torch.rand(6, 3, 4, 4)), 2, num_workers=1),
    ],
    ids=["list", "own iteration", "text", "tensors"],
)
def test_anything_else_is_prefetched(loader):
    ours = pickle.loads(pickle.dumps(optimize(loader, "cpu")))
    assert_equal(seeded_epoch(ours), seeded_epoch(loader))
    for name in ("decode", "resize", "kernels", "normalization", "cache"):
        assert ours.stats.paths[name].startswith("off: ")
    assert could_help(loader) == isinstance(loader, Doubling)


def test_without_the_optional_libraries(photo_root):
    code = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys("simplejpeg numba tensordict webdataset torchdata".split()))
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Pad
from prefetch import optimize
from tests.vision.datasets import seeded_epoch
from tests.vision.pipelines import folder, training

large_enough_for_kernels = Compose([Pad(100), training()])
plain = DataLoader(folder(Path(sys.argv[1]), large_enough_for_kernels), 4)
ours = optimize(plain, "cpu")
for (got, _), (expected, _) in zip(seeded_epoch(ours), seeded_epoch(plain), strict=True):
    assert torch.equal(got, expected)
print(ours.stats.paths["decode"], ours.stats.paths["kernels"], sep="\\n")
"""
    decode, kernels = run_python(code, str(photo_root)).splitlines()
    assert decode.startswith("off: simplejpeg is not installed")
    assert kernels.startswith("off: Numba")
