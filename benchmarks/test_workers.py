"""From the workers to the loop: shared buffers, and normalization outside the workers."""

import os
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms

from prefetch import PrefetchLoader
from prefetch.transport.buffers import SharedBuffers
from tests.support import shared_bytes

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH, SIDE = 128, 224
BATCH_BYTES = BATCH * 3 * SIDE * SIDE

# Decoders give interleaved pixels. A cache of decoded images may hold either order.
each_order = pytest.mark.parametrize("order", ["planar", "interleaved"])


class Decoded(Dataset):
    """Images in memory, as arrays of shape (height, width, channel). Too many for a cache."""

    def __init__(self, batches, order, transform):
        self.length, self.transform = batches * BATCH, transform
        pixels = np.random.default_rng(0).integers(256, size=(512, SIDE, SIDE, 3), dtype=np.uint8)
        planar = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        self.images = planar if order == "planar" else pixels

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.transform(self.images[index % len(self.images)]), index


def as_array(image):
    return image.transpose(2, 0, 1)


def as_tensor(image):
    return torch.from_numpy(as_array(image))


def loader(batches, order, transform=as_tensor, **options):
    options = {"num_workers": 2, "persistent_workers": True} | options
    return DataLoader(Decoded(batches, order, transform), BATCH, **options)


def timms(batches, order, device="cpu", dtype=torch.float32, **options):
    """timm's loader with each collate function that it can use, by name."""
    timm = pytest.importorskip("timm.data.loader")
    return {
        f"timm, {collate.__name__}": timm.PrefetchLoader(
            loader(batches, order, transform, collate_fn=collate, **options),
            mean=MEAN,
            std=STD,
            device=torch.device(device),
            img_dtype=dtype,
        )
        for collate, transform in ((timm.fast_collate, as_array), (default_collate, as_tensor))
    }


def epoch(batches, read=lambda images: None):
    def run():
        for images, _ in batches:
            read(images)
        if images.is_cuda:
            torch.cuda.synchronize()

    return run


def on_one_thread(work):
    def run():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        work()
        torch.set_num_threads(threads)

    return run


def race_loaders(race, ours, rivals, *, rounds=5, atol=1e-5):
    """The seconds of an epoch, after a check that all yield the same.

    "timm" is its best, also of thread counts: torch's threads can be in the workers' way.
    """
    expected = next(iter(ours))[0]
    for rival in rivals.values():
        torch.testing.assert_close(next(iter(rival))[0], expected, atol=atol, rtol=0)
    runs = {name: epoch(rival) for name, rival in rivals.items()}
    if expected.is_cpu:
        runs |= {f"{k}, one thread": on_one_thread(run) for k, run in runs.items() if "timm" in k}
    with ours:
        seconds = race(epoch(ours), rounds=rounds, **runs)
    return seconds | {"timm": min(time for name, time in seconds.items() if "timm" in name)}


@each_order
def test_decoded_images(race, order):
    batches = 20
    in_workers = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    ours = PrefetchLoader(loader(batches, order), "cpu", mean=MEAN, std=STD)
    rivals = timms(batches, order) | {"in workers": loader(batches, order, in_workers)}
    seconds = race_loaders(race, ours, rivals)
    name = f"Decoded {order} images to float32"
    race.report(f"{name}: images/s", batches * BATCH / seconds["ours"])
    race.report(f"{name}: x timm", seconds["timm"] / seconds["ours"], at_least=2.2)
    gain = seconds["in workers"] / seconds["ours"]
    race.report(f"{name}: x ToTensor and Normalize in the workers", gain, at_least=3)


@each_order
def test_workers_that_start_each_epoch(race, order):
    ours = PrefetchLoader(loader(20, order, persistent_workers=False), "cpu", mean=MEAN, std=STD)
    seconds = race_loaders(race, ours, timms(20, order, persistent_workers=False))
    name = f"Decoded {order} images, new workers for each 20 batches"
    race.report(f"{name}: images/s", 20 * BATCH / seconds["ours"])
    race.report(f"{name}: x timm", seconds["timm"] / seconds["ours"], at_least=1.5)


@each_order
def test_hand_off(race, order):
    def read(images):
        images.numpy().max()

    batches, plain = 40, loader(40, order)
    with PrefetchLoader(loader(batches, order), "cpu") as ours:
        seconds = race(epoch(ours, read), plain=epoch(plain, read), rounds=5)
    name = f"Hand-off of {order} uint8 images"
    race.report(f"{name}: images/s", batches * BATCH / seconds["ours"])
    race.report(f"{name}: x the DataLoader", seconds["plain"] / seconds["ours"], at_least=3)


def test_tiny_batches(race):
    def build():
        samples = [(torch.rand(16), index) for index in range(8)] * batches
        return DataLoader(samples, 8, num_workers=2, persistent_workers=True)

    batches = 1000
    with PrefetchLoader(build(), "cpu") as ours:
        seconds = race(epoch(ours), plain=epoch(build()), rounds=5)
    race.report("Tiny batches from workers: µs a batch", 1e6 * seconds["ours"] / batches)
    gain = seconds["plain"] / seconds["ours"]
    race.report("Tiny batches from workers: x the DataLoader", gain, at_least=2)


def test_the_engines_calls_for_a_batch(race):
    """Finding a batch's buffer and its page lock, which the engine does for each large tensor."""
    source, buffers, calls = loader(8, "planar"), SharedBuffers(torch.device("cpu"), 2), 100_000
    source.collate_fn = buffers.collate_for(source, keep_layout=False)
    batches = [images for images, _ in source]
    for images in batches:
        buffers.arena.mapping_at(images.data_ptr()).is_locked = True  # as in steady state

    def run():
        for _ in range(calls):
            assert buffers.holds(images) and buffers.lock(images)

    seconds = race(run, rounds=3)["ours"]
    race.report("Finding a batch's locked buffer: µs", 1e6 * seconds / calls, at_most=1)


def test_ten_times_as_many_batches(race):
    peaks = {}

    def watched(count):
        batches = PrefetchLoader(loader(count, "planar"), "cpu", mean=MEAN, std=STD)

        def run():
            # Alone, and with new workers, so that the memory is this loader's.
            with batches:
                epoch(batches)()
                start = time.perf_counter()
                epoch(batches)()
                rate = count / (time.perf_counter() - start)
                family = [psutil.Process(), *psutil.Process().children()]
                held = sum(process.memory_full_info().pss for process in family)
                peaks.setdefault(count, []).append((rate, held, shared_bytes()))

        return run

    race(watched(400), short=watched(40), rounds=2)
    long, short = (np.median(peaks[count][1:], axis=0) for count in (400, 40))
    name = "400 batches an epoch over 40"
    race.report(f"{name}: rate", long[0] / short[0], at_least=0.9)
    race.report(f"{name}: memory of all processes", long[1] / short[1], at_most=1.1)
    race.report("Shared buffers of 2 workers, in batches", long[2] / BATCH_BYTES, at_most=10.1)


@pytest.mark.gpu
def test_decoded_images_to_a_gpu(race):
    batches, order = 100, "interleaved"
    options = {"num_workers": min(len(os.sched_getaffinity(0)), 8), "pin_memory": True}
    ours = PrefetchLoader(
        loader(batches, order, **options), "cuda", mean=MEAN, std=STD, dtype=torch.bfloat16
    )
    rivals = timms(batches, order, "cuda", torch.bfloat16, **options)
    pinned = torch.empty(BATCH_BYTES, dtype=torch.uint8, pin_memory=True)
    rivals_seconds = race_loaders(race, ours, rivals, rounds=3, atol=0.06)

    start = time.perf_counter()
    for _ in range(batches):
        pinned.cuda(non_blocking=True)
    torch.cuda.synchronize()
    seconds = rivals_seconds | {"copies": time.perf_counter() - start}
    name = f"Decoded images to bfloat16 on a GPU, {options['num_workers']} workers"
    race.report(f"{name}: images/s", batches * BATCH / seconds["ours"])
    race.report(f"{name}: x timm", seconds["timm"] / seconds["ours"], at_least=3)
    race.report(f"{name}: share of pinned-copy bandwidth", seconds["copies"] / seconds["ours"])
