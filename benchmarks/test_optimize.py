"""`optimize` against the unchanged script and other libraries. See photos.py for the files."""

import os

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from benchmarks.image_rivals import RIVALS
from benchmarks.photos import (
    BATCH,
    TO_FLOATS,
    TRAINING,
    TRANSFORMS,
    WORKERS,
    camera_folder,
    check_a_seeded_batch,
    epoch,
    photo_folder,
    source,
    spread,
)
from benchmarks.pipelines import PIPELINES
from benchmarks.view_rivals import VIEW_RIVALS, VIEWS
from prefetch import optimize

# Short epochs in more rounds suffer less from a machine whose speed drifts.
SAMPLES, ROUNDS = 640, 5


class Cifar(Dataset):
    """Does with its arrays what torchvision's CIFAR10 does."""

    def __init__(self, padding_mode):
        self.data = np.random.default_rng(0).integers(0, 256, (5120, 32, 32, 3), np.uint8)
        crop = v1.RandomCrop(32, padding=4, padding_mode=padding_mode)
        self.transform = v1.Compose([crop, v1.RandomHorizontalFlip(), *TO_FLOATS])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), index % 10


def against_unchanged(race, name, dataset, target, rounds=ROUNDS, aim=None, **options):
    check_a_seeded_batch(dataset, "cpu", **options)
    unchanged = source(dataset)
    with optimize(source(dataset), "cpu", **options) as ours:
        seconds = race(lambda: epoch(ours), unchanged=lambda: epoch(unchanged), rounds=rounds)
    speed = seconds["unchanged"] / seconds["ours"]
    race.report(f"optimize, {name}: x unchanged", speed, at_least=target, aim=aim)


@pytest.mark.parametrize("rival", VIEW_RIVALS)
@pytest.mark.parametrize("name", VIEWS)
def test_rewritten_for_a_rival(race, name, rival):
    kind, dataset = photo_folder()[1], PIPELINES[name].make(None, PIPELINES[name].samples)
    theirs = VIEW_RIVALS[rival](dataset.samples, VIEWS[name])
    with optimize(source(dataset), "cpu") as ours:
        seconds = race(lambda: epoch(ours), theirs=theirs, rounds=ROUNDS)
    race.report(f"optimize, {kind}, {name}: x {rival}", seconds["theirs"] / seconds["ours"], aim=1)
    race.report(f"{rival}, {kind}, {name}: images/s", len(dataset) / seconds["theirs"])


@pytest.mark.parametrize(("work", "target"), [("training", 3.5), ("validation", 4.5)])
def test_camera_photos(race, tmp_path, work, target):
    folder, kind = camera_folder(tmp_path)
    dataset = spread(ImageFolder(folder, TRANSFORMS[work]), WORKERS * BATCH)
    against_unchanged(race, f"{kind}, {work}, draft", dataset, target, rounds=3, fidelity="draft")


@pytest.mark.parametrize("padding", ["constant", "reflect"])
def test_cifar_arrays(race, padding):
    against_unchanged(race, f"CIFAR-sized arrays, {padding} padding", Cifar(padding), 1.3)


@pytest.mark.parametrize("rival", RIVALS)
def test_against_a_library(race, scratch, rival):
    folder, kind = photo_folder()
    dataset, copy = ImageFolder(folder, TRAINING), ImageFolder(folder)
    dataset.samples = copy.samples = [dataset.samples[i] for i in spread(dataset, SAMPLES).indices]
    theirs, size = RIVALS[rival](copy), 2 * sum(os.path.getsize(path) for path, _ in copy.samples)
    with (
        optimize(source(dataset), "cpu") as ours,
        optimize(source(dataset), "cpu", cache=scratch, cache_size=size) as packed,
    ):
        rivals = {"theirs": theirs, "packed": lambda: epoch(packed)}
        seconds = race(lambda: epoch(ours), **rivals, rounds=ROUNDS)
    name, target = f"optimize, {kind}, training", 1.5 if rival == "timm" else None
    race.report(f"{name}: x {rival}", seconds["theirs"] / seconds["ours"], at_least=target)
    race.report(f"{name}, packed cache: x {rival}", seconds["theirs"] / seconds["packed"])
    race.report(f"{rival}, {kind}, training: images/s", SAMPLES / seconds["theirs"])


def test_worker_memory_stays_flat(race):
    dataset, others = ImageFolder(photo_folder()[0], TRAINING), psutil.Process().children()
    with optimize(source(spread(dataset, 1024)), "cpu") as loader:
        megabytes = []
        for _ in range(10):
            epoch(loader)
            workers = set(psutil.Process().children()) - set(others)
            megabytes.append(max(worker.memory_info().rss for worker in workers) / 1e6)
    race.report("optimize: a worker's MB after 1,024 samples", megabytes[0])
    race.report(
        "optimize: its MB more after ten times as many", megabytes[-1] - megabytes[0], at_most=20
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", ["small", "camera"])
def test_a_pretrained_model_agrees(race, tmp_path, size):
    """With the model's own validation transform. It downloads 45 MB of weights."""
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"cannot get the weights: {error}")
    model = model.eval().to(memory_format=torch.channels_last)
    folder, kind = photo_folder() if size == "small" else camera_folder(tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = ImageFolder(folder, transform)

    @torch.inference_mode()
    def predict(loader):
        batches = (images.contiguous(memory_format=torch.channels_last) for images, _ in loader)
        return torch.cat([model(images).softmax(1) for images in batches])

    plain = predict(source(dataset, shuffle=False))
    for fidelity in ("exact", "close", "draft"):
        with optimize(source(dataset, shuffle=False), "cpu", fidelity=fidelity) as loader:
            ours = predict(loader)
        name = f"ResNet-18 on {len(dataset)} {kind}, {fidelity}"
        race.report(f"{name}: same class", (ours.argmax(1) == plain.argmax(1)).sum().item())
        change = (ours - plain).abs().amax(1).mean().item()
        race.report(f"{name}: mean of the largest change in a probability, in %", 100 * change)
