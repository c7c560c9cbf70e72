"""Each piece of advice is followed in a made-up case where it must help.

The costs are sleeps or a driven clock, and dwarf the real work, so a busy machine changes nothing.
"""

import errno
import pickle
import re
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchvision import transforms

from prefetch import PrefetchLoader, limits, optimize
from prefetch.compiled import linking
from prefetch.stats import advice
from prefetch.stats.figures import Figures
from prefetch.vision import kernels, plan
from prefetch.vision.cache.store import Store
from prefetch.vision.formats import jpeg
from prefetch.vision.plan import reference
from tests.stats.test_stats import clock  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    """One, unless a test says otherwise."""
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)

    def set_count(count):
        monkeypatch.setattr(limits, "cores", lambda: count)

    set_count(1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield set_count
    torch.set_num_threads(threads)


def row(loader, name):
    found = re.search(rf"^  {name} +(.*(\n {{18}}.*)*)", str(loader.stats), re.MULTILINE)
    return " ".join(found[1].split())


def run(loader, step=lambda: None, epochs=1):
    """The last epoch's seconds without its start-up, and the advice."""
    for _ in range(epochs):
        for _ in loader:
            step()
    return loader.stats.wait_seconds + loader.stats.step_seconds, row(loader, "try next")


class Slow(Dataset):
    def __init__(self, seconds, count=12):
        self.seconds, self.count = seconds, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


@pytest.mark.parametrize("workers", [0, 1])
def test_more_workers(cores, workers):
    cores(4)
    before, text = run(PrefetchLoader(DataLoader(Slow(0.08), num_workers=workers), "cpu"))
    assert text.startswith("num_workers=4")
    after, text = run(PrefetchLoader(DataLoader(Slow(0.08), num_workers=4), "cpu"))
    assert after < 0.7 * before and "num_workers" not in text


def test_ranks_share_the_cores_and_a_stream_must_be_split(cores, monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(Slow(0.02)[index] for index in range(3))

    cores(16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    _, text = run(PrefetchLoader(DataLoader(Stream()), "cpu"))
    assert text.startswith("num_workers=4 in place of 0, if the dataset splits its data")


def test_persistent_workers():
    def startup_and_advice(**settings):
        source = DataLoader(
            range(8), worker_init_fn=lambda _: time.sleep(0.5), **FORKED, **settings
        )
        with PrefetchLoader(source, "cpu") as loader:
            advised = [run(loader, partial(time.sleep, 0.01))[1] for _ in range(2)]
        return loader.stats.startup_seconds, advised

    before, advised = startup_and_advice()
    assert all(text.startswith("persistent_workers=True") for text in advised)
    after, advised = startup_and_advice(persistent_workers=True)
    assert after < before - 0.25 and not any("persistent" in text for text in advised)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_reader_thread(depth):
    def source():
        return (Slow(0.05)[index] for index in range(8))

    step = partial(time.sleep, 0.05)
    before, text = run(PrefetchLoader(source(), "cpu", depth=depth), step)
    assert text.startswith("background=True") and ("depth=2" in text) == (depth == 0)
    after, text = run(PrefetchLoader(source(), "cpu", background=True), step)
    assert after < 0.85 * before and "background" not in text


def test_no_thread_where_it_has_nothing_to_overlap(clock):  # noqa: F811
    source = (clock.spend(100, index) for index in range(8))
    _, text = run(PrefetchLoader(source, "cpu"), partial(clock.spend, 1))
    assert text.startswith("read the source in parallel")


@pytest.mark.parametrize("wrapped", [False, True])
def test_no_thread_for_workers_that_overlap_the_step_already(wrapped):
    class Wrapper:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    source = DataLoader(Slow(0.06, 6), **FORKED)
    loader = PrefetchLoader(Wrapper(source) if wrapped else source, "cpu", background=False)
    _, text = run(loader, partial(time.sleep, 0.02))
    assert "background" not in text and "optimize" not in text


def test_a_cheaper_transform(clock):  # noqa: F811
    def seconds_and_advice(cost):
        loader = PrefetchLoader(range(8), "cpu", transform=partial(clock.spend, cost))
        return run(loader, partial(clock.spend, 100))

    (before, text), (after, done) = seconds_and_advice(200), seconds_and_advice(1)
    assert text == "make transform= cheaper" and after < before / 2
    assert done.startswith("nothing here")


class Photos(Dataset):
    def __init__(self, files, *steps):
        self.files = files
        last = [transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
        self.transform = transforms.Compose(
            [transforms.RandomResizedCrop(16, (0.9, 1)), *steps, *last]
        )

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]).convert("RGB"))


@pytest.fixture
def files(tmp_path):
    files = [tmp_path / f"{index}.jpg" for index in range(8)]
    for seed, file in enumerate(files):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)).save(
            file
        )
    return files


def test_optimize(files, monkeypatch):
    pytest.importorskip("simplejpeg")
    stock = Image.core.jpeg_decoder
    slow = lambda *args: time.sleep(0.08) or stock(*args)  # noqa: E731
    monkeypatch.setattr(Image.core, "jpeg_decoder", slow)
    source = DataLoader(Photos(files), **FORKED)
    before, text = run(PrefetchLoader(source, "cpu"))
    assert text.startswith("prefetch.optimize(loader)")
    after, text = run(optimize(source, "cpu"))
    assert after < 0.7 * before and "optimize" not in text


def test_fewer_bytes(files):
    """By figures of a loop that waits for copies, whose time follows their bytes."""

    def bytes_and_advice(loader):
        list(loader)
        waiting = Figures(8, copy_seconds=2, copy_wait_seconds=1, step_seconds=1)
        return loader.stats.bytes, advice.advise(waiting, loader.stats._paths)

    source = DataLoader(Photos(files))
    assert bytes_and_advice(PrefetchLoader(source, "cpu"))[1].startswith("prefetch.optimize")
    floats = [torch.zeros(2, 3, 8, 8)]
    assert "as uint8" in bytes_and_advice(PrefetchLoader(floats, "cpu"))[1]
    assert "uint8" not in bytes_and_advice(optimize(source, "cpu"))[1]


def test_fewer_bytes_on_a_device(sim):
    def copied(batch, **options):
        loader = PrefetchLoader([batch] * 8, "sim", **options)
        run(loader, partial(torch.sim.sleep, 5))
        torch.sim.synchronize()
        return loader.stats.bytes, row(loader, "try next")

    sim.real_time, sim.copy_ms = True, 80
    pixels, unused = torch.zeros(2, 3, 8, 8, dtype=torch.uint8), torch.zeros(1000)
    floats, text = copied({"image": pixels.float(), "unused": unused})
    assert "as uint8" in text
    normalize = {"mean": 0.5, "std": 0.25}
    uint8, text = copied({"image": pixels, "unused": unused}, **normalize)
    assert "keep_on_cpu" in text and "uint8" not in text
    least, _ = copied({"image": pixels, "unused": unused}, keep_on_cpu="unused", **normalize)
    assert (floats - uint8, uint8 - least) == (8 * 3 * pixels.nbytes, 8 * unused.nbytes)


@pytest.fixture
def costs(clock, monkeypatch):  # noqa: F811
    """On the driven clock, a JPEG's decoding costs `costs["decode"]` at full scale."""
    pytest.importorskip("simplejpeg")
    costs, decode = {"decode": 0.004}, jpeg.Jpeg.decode

    def timed_decode(decoder, box, scale):
        clock.spend(costs["decode"] / scale**2)
        return decode(decoder, box, scale)

    monkeypatch.setattr(jpeg.Jpeg, "decode", timed_decode)
    monkeypatch.setattr(jpeg.Jpeg, "can_pack", False)  # so that the cache holds pixels
    monkeypatch.setattr("prefetch.vision.report.perf_counter", lambda: clock.now)
    monkeypatch.setattr("prefetch.vision.attach.fetch._TIMED_EVERY", 1)
    return costs


@pytest.fixture
def advised(clock, cores, costs):  # noqa: F811
    """`run` for `optimize` without workers, on a machine that has no core to spare."""
    cores(0)

    def run_optimized(dataset, epochs=1, collate_fn=None, **options):
        loader = optimize(DataLoader(dataset, collate_fn=collate_fn), "cpu", **options)
        return *run(loader, partial(clock.spend, 0.0001), epochs), loader

    return run_optimized


def test_a_cache_and_a_larger_one(advised, clock, files, tmp_path):  # noqa: F811
    before, text, _ = advised(Photos(files))
    assert text.startswith("cache=True")
    small = {"cache": tmp_path / "small", "cache_size": 150_000}
    partly, text, _ = advised(Photos(files), epochs=2, **small)
    assert text.startswith("a larger cache_size")
    _, text, loader = advised(Photos(files), cache=tmp_path / "large")
    assert "the cache is filling" in text
    after, text = run(loader, partial(clock.spend, 0.0001))
    assert after < partly / 2 < before / 2 and text.startswith("nothing here")


def test_draft(advised, costs, files):
    costs["decode"] = 0.1
    assert advised(Photos(files))[1].startswith("cache=True")  # A draft of these is no quicker.
    for file in files:
        Image.open(file).save(file, progressive=True)
    before, text, _ = advised(Photos(files))
    assert text.startswith('fidelity="draft"')
    after, text, _ = advised(Photos(files), fidelity="draft")
    assert after < before * 0.6 and text.startswith("cache=True")


def test_the_slowest_step_is_named(advised, clock, files):  # noqa: F811
    class RandAugment:
        def __call__(self, image):
            return clock.spend(0.006, image)

    before, text, loader = advised(Photos(files, RandAugment()))
    assert row(loader, "loading") == "RandAugment takes 60% of a sample (10.00 ms), decoding 40%"
    assert text == "make RandAugment cheaper, or apply it less often"
    assert advised(Photos(files))[0] < before / 2


def test_a_slow_collate_and_a_slow_dataset_are_named(advised, clock, files):  # noqa: F811
    class Remote(Photos):
        def __getitem__(self, index):
            return clock.spend(0.01, super().__getitem__(index))

    def collate(samples):
        return clock.spend(0.01, default_collate(samples))

    collating, text, _ = advised(Photos(files), collate_fn=collate)
    assert text == "make collate_fn cheaper"
    reading, text, _ = advised(Remote(files))
    assert "the dataset's own code" in text
    assert advised(Photos(files))[0] < min(collating, reading) / 2


def test_more_workers_than_cores_for_a_dataset_that_waits():
    before, text = run(optimize(DataLoader(Slow(0.08), **FORKED), "cpu"))
    assert "more workers than cores" in text
    after, _ = run(optimize(DataLoader(Slow(0.08), num_workers=4), "cpu"))
    assert after < 0.7 * before


def test_reading_in_parallel():
    before, text = run(PrefetchLoader(iter(Slow(0.08)[index] for index in range(12)), "cpu"))
    assert text.startswith("read the source in parallel")
    assert run(PrefetchLoader(DataLoader(Slow(0.08), num_workers=4), "cpu"))[0] < 0.7 * before


def test_cheaper_samples():
    before, text = run(PrefetchLoader(DataLoader(Slow(0.06), **FORKED), "cpu"))
    assert text.startswith("make each sample cheaper")
    assert run(PrefetchLoader(DataLoader(Slow(0.01), **FORKED), "cpu"))[0] < 0.7 * before


def test_a_step_moved_to_the_device(clock, cores, costs, files, sim):  # noqa: F811
    def jitter(images):  # for one image or a batch alike
        return clock.spend(0.05, images)

    def hosts_seconds(dataset, **options):
        loader, start = optimize(DataLoader(dataset, 4), "sim", **options), clock.now
        list(loader)
        waiting = Figures(2, read_seconds=1, loader_wait_seconds=1, step_seconds=1)
        return clock.now - start, advice.advise(waiting, loader.stats._paths)

    cores(0)
    before, text = hosts_seconds(Photos(files, jitter))
    assert text.endswith("for the whole batch, in transform=")
    assert hosts_seconds(Photos(files), transform=jitter)[0] < before / 2


@pytest.fixture
def without_kernels(clock, monkeypatch):  # noqa: F811
    """`without_kernels(reason)` leaves all to the reference, which costs 10 µs a value."""
    apply = reference.apply

    def by_the_value(operation, image):
        return clock.spend(3e-5 * image.width * image.height, apply(operation, image))

    monkeypatch.setattr(reference, "apply", by_the_value)
    return lambda reason: monkeypatch.setattr(kernels, "find", lambda kind: reason)


def test_smaller_images_to_resize(advised, files, without_kernels):
    without_kernels("there is no kernel for it")
    before, text, _ = advised(Photos(files))
    assert text.startswith("resize less")
    for file in files:
        Image.open(file).resize((32, 32)).save(file)
    assert advised(Photos(files))[0] < before / 2


def test_numba_and_waiting_for_the_compiler(advised, files, without_kernels, monkeypatch):
    pytest.importorskip("numba")
    assert not kernels.wait(plan.Resize)
    with_kernels, _, _ = advised(Photos(files))
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(linking.Unsupported) as missing:
        linking.check_support()
    without_kernels(str(missing.value))
    before, text, _ = advised(Photos(files))
    assert text.startswith("pip install numba") and with_kernels < before / 2
    without_kernels(kernels.COMPILING)
    assert advised(Photos(files))[1].startswith("nothing yet: the kernels are still compiling")


def test_close_for_torchvisions_blur(advised, clock, files, monkeypatch):  # noqa: F811
    pytest.importorskip("numba")
    assert not kernels.wait(plan.TorchBlur)
    convolve = transforms._functional_tensor.conv2d
    slow = lambda *args, **options: clock.spend(0.05, convolve(*args, **options))  # noqa: E731
    monkeypatch.setattr(transforms._functional_tensor, "conv2d", slow)
    dataset = Photos(files, transforms.GaussianBlur(5))
    before, text, _ = advised(dataset)
    assert text.startswith('fidelity="close"')
    after, text, _ = advised(dataset, fidelity="close")
    assert after < before / 2 and "close" not in text


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("reading", "use more workers than cores"),
        ("cache", "if this lasts beyond the epoch that fills the cache"),
        ("hue", "make hue cheaper"),
    ],
)
def test_other_stages(cores, files, monkeypatch, stage, expected):
    cores(0)
    monkeypatch.setattr(kernels, "find", lambda kind: "there is no kernel for it")
    dataset = Photos(files, transforms.ColorJitter(hue=0.1))
    list(loader := optimize(DataLoader(dataset), "cpu", cache=files[0].parent / "cache"))
    times = loader.stats.sample_times
    times[stage] += 1000
    monkeypatch.setattr(loader._extension, "sample_times", lambda: times)
    waiting = Figures(8, read_seconds=1, loader_wait_seconds=1, step_seconds=1)
    assert advice.advise(waiting, loader.stats._paths).startswith(expected)


def test_a_blocked_cache(advised, clock, files, tmp_path, monkeypatch):  # noqa: F811
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space"):
        patch.setattr(Store, "create", no_space)
        before, text, _ = advised(Photos(files), epochs=2, cache=tmp_path / "full")
    assert text.startswith("remove what blocks the cache")
    assert advised(Photos(files), epochs=2, cache=tmp_path / "free")[0] < before / 2


def test_statistics_can_be_pickled(files):
    loader = PrefetchLoader(DataLoader(Photos(files)), "cpu")
    list(loader)
    assert pickle.loads(pickle.dumps(loader.stats)).batches == 8
