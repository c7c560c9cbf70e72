"""What `optimize` costs where it has little to gain: memory, tiny samples, and the first batch."""

import os
import re
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from benchmarks.photos import TO_FLOATS, photo_folder, spread
from prefetch import optimize
from prefetch.file_versions import SETTLED_NS

ALLOWED_MB = 128  # beyond 1.25 times the plain worker's peak


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    """12 megapixels each. They are smooth, so that they decode quickly."""
    root = tmp_path_factory.mktemp("large")
    (root / "class").mkdir()
    for number, colours in enumerate(np.random.default_rng(0).integers(256, size=(8, 6, 8, 3))):
        picture = Image.fromarray(colours.astype(np.uint8))
        picture.resize((4000, 3000), Image.Resampling.BILINEAR).save(root / f"class/{number}.jpg")
    return root


def peak_of_worker(loader):
    """The most MB that the loader's one persistent worker had resident during an epoch."""
    others = psutil.Process().children()
    deque(loader, maxlen=0)
    started = set(psutil.Process().children()) - set(others)
    (worker,) = (child for child in started if "--multiprocessing-fork" in child.cmdline())
    status = Path(f"/proc/{worker.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("batch_size", [32, 320])
def test_memory_of_a_worker(race, large_photos, batch_size):
    photos = ImageFolder(large_photos, v1.Compose([v1.RandomCrop(224), *TO_FLOATS]))

    def loader():
        # A forked worker would count this process's memory, which depends on earlier benchmarks.
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
        return DataLoader(spread(photos, batch_size), batch_size, **options)

    name, plain = f"Crops of 12 MP photos, batch {batch_size}", peak_of_worker(loader())
    race.report(f"{name}: a plain worker's peak MB", plain)
    for how, cache in [("optimize", False), ("the cache", True)]:
        with optimize(loader(), "cpu", cache=cache) as ours:
            peak = peak_of_worker(ours)
        race.report(f"{name}: with {how}", peak, at_most=1.25 * plain + ALLOWED_MB)


class Digits(Dataset):
    """Does with its tensor what torchvision's MNIST does."""

    def __init__(self):
        self.data = torch.randint(256, (2048, 28, 28), dtype=torch.uint8)
        self.transform = v1.Compose([v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index].numpy())), index % 10


@pytest.mark.parametrize(("batch_size", "target"), [(1, 3), (32, 1.1)])
def test_tiny_samples_without_workers(race, batch_size, target):
    plain = DataLoader(Digits(), batch_size)
    with optimize(plain, "cpu") as ours:
        assert torch.equal(next(iter(ours))[0], next(iter(plain))[0])
        seconds = race(lambda: deque(ours, maxlen=0), plain=lambda: deque(plain, maxlen=0))
    name = f"MNIST-sized samples, no workers, batch {batch_size}"
    race.report(f"{name}: µs a sample", 1e6 * seconds["ours"] / len(plain.dataset))
    race.report(f"{name}: time over plain", seconds["ours"] / seconds["plain"], at_most=target)


@pytest.mark.parametrize("cache", [False, True], ids=["no cache", "a cache that misses"])
@pytest.mark.parametrize("format", ["jpeg", "png"])
@pytest.mark.filterwarnings("ignore:cache=.* has no effect")
def test_reading_only_the_size(race, tmp_path, format, cache):
    photos = ImageFolder(photo_folder()[0], loader=lambda path: Image.open(path).width)
    if format == "png":
        (tmp_path / "class").mkdir()
        for number, (path, _) in enumerate(photos.samples[:128]):
            Image.open(path).convert("RGB").save(tmp_path / f"class/{number}.png", compress_level=1)
        photos = ImageFolder(tmp_path, loader=photos.loader)
    plain = DataLoader(photos, 32)
    with optimize(plain, "cpu", cache=cache and tmp_path / "cache") as ours:
        seconds = race(lambda: deque(ours, maxlen=0), plain=lambda: deque(plain, maxlen=0))
    micros = {name: 1e6 * each / len(photos) for name, each in seconds.items()}
    name = f"The size alone of a {format.upper()} file, cache={cache}"
    race.report(f"{name}: µs, plain", micros["plain"])
    race.report(f"{name}: µs", micros["ours"], at_most=1.1 * micros["plain"] + 50)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
def test_reading_only_the_size_of_single_samples(race):
    def kilobytes(loader):
        before = psutil.Process().io_counters().read_chars
        deque(loader, maxlen=0)
        return (psutil.Process().io_counters().read_chars - before) / len(photos) / 1000

    photos = ImageFolder(photo_folder()[0], loader=lambda path: Image.open(path).width)
    plain = DataLoader(photos, batch_size=None)
    with optimize(plain, "cpu") as ours:
        race(lambda: deque(ours, maxlen=0), rounds=1)
        name = "The size alone, batch_size=None: kB read of each file"
        race.report(f"{name}, plain", expected := kilobytes(plain))
        race.report(name, kilobytes(ours), at_most=1.5 * expected)


@pytest.mark.parametrize("budget", ["1GB", "1MB"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_crops_of_a_large_bmp(race, large_photos, tmp_path, mode, budget):
    """On one thread, so the time is the CPU's. Pillow maps a gray file, and reads only the crop."""
    (tmp_path / "class").mkdir()
    photo = Image.open(large_photos / "class/0.jpg").convert(mode).resize((6000, 4000))
    photo.save(tmp_path / "class/0.bmp")
    time.sleep(SETTLED_NS / 1e9)  # The cache reads a file that is new, whatever it holds.
    crop = v1.Compose([v1.RandomCrop(224), v1.ToTensor()])
    photos = spread(ImageFolder(tmp_path, crop, loader=Image.open), 8 if mode == "RGB" else 256)
    plain = DataLoader(photos, 32)
    with optimize(plain, "cpu", cache=True, cache_size=budget, threads=1) as ours:
        seconds = race(lambda: deque(ours, maxlen=0), plain=lambda: deque(plain, maxlen=0))
    name = f"Crops of a 24 MP BMP in {mode}, with a cache of {budget}: time over plain"
    race.report(name, seconds["ours"] / seconds["plain"], at_most=1.3)


FIRST_BATCH = """
import sys, time
from torchvision.datasets import ImageFolder
from benchmarks.photos import photo_folder, source
from benchmarks.recipes import moco_v2
from prefetch import optimize
from prefetch.vision import kernels

loader = source(ImageFolder(photo_folder()[0], moco_v2()))
start = time.perf_counter()
if sys.argv[1] == "optimize":
    loader = optimize(loader, "cpu")
next(iter(loader))
print(time.perf_counter() - start)
if sys.argv[1] == "optimize":
    loader.close()
    kernels.wait()  # Otherwise the compilers would go on during the next benchmark.
print(time.perf_counter() - start)
"""


def test_the_first_batch(race, tmp_path):
    """In a new process, with the MoCo recipe, which needs most of the kernels."""

    def seconds(how):
        done = subprocess.run(
            [sys.executable, "-c", FIRST_BATCH, how],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
            stdout=subprocess.PIPE,
            check=True,
        )
        return [float(line) for line in done.stdout.split()]

    (plain, _), (empty, compiled), (kept, _) = map(seconds, ["plain", "optimize", "optimize"])
    race.report("First batch: seconds, plain", plain)
    race.report("First batch: seconds with an empty compile cache", empty, at_most=plain + 1)
    race.report("First batch: seconds with compiled kernels", kept)
    race.report("Seconds until every kernel is compiled", compiled)
