"""Plans that run later, and on other threads."""

import gc
import io
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import CenterCrop, Resize

from prefetch import optimize, to_cpu
from prefetch.compiled.loops import KERNELS
from prefetch.compiled.registry import registry
from prefetch.vision import kernels
from prefetch.vision.plan import jobs, runner
from prefetch.vision.plan.image import later_pixels_of
from prefetch.vision.session import Session
from tests.support import eventually
from tests.vision.datasets import assert_equal, seeded_epoch, usual
from tests.vision.images.support import encode, optimized, photo
from tests.vision.pipelines import OwnFiles, Views, folder, training

PHOTO = encode(photo())


def pool_threads():
    return [thread for thread in threading.enumerate() if "prefetch-images" in thread.name]


def queue_one():
    return later_pixels_of(Image.open(io.BytesIO(PHOTO)).resize((9, 9)))


@pytest.fixture
def ran_on(monkeypatch):
    """The thread of each plan that has run."""
    threads, run = [], runner.run
    monkeypatch.setattr(
        runner, "run", lambda plan: threads.append(threading.get_ident()) or run(plan)
    )
    return threads


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_threads_change_no_bit_and_no_count(photo_root, workers, cache, device):
    loader = DataLoader(folder(photo_root, Views()), 8, True, num_workers=workers)
    with optimize(loader, device, threads=4, cache=cache) as ours:
        for seed in range(2):
            assert_equal(seeded_epoch(ours, seed), seeded_epoch(loader, seed))
        assert not cache or (ours.stats.cache.hits, ours.stats.cache.misses) == (8, 8)
        assert "" not in ours.stats.sample_times and "resizing" in ours.stats.sample_times


def test_the_dataset_stays_on_the_loops_thread_and_close_ends_the_pool(photo_root):
    callers, transform = set(), training()

    def augment(image):
        callers.add(threading.get_ident())
        return transform(image)

    before = pool_threads()
    with optimize(DataLoader(OwnFiles(photo_root, augment), 8), "cpu", threads=3) as ours:
        list(ours)
        assert callers == {threading.get_ident()} and set(pool_threads()) - set(before)
    assert not set(pool_threads()) - set(before)


def test_the_pool_works_while_the_caller_goes_on(ran_on):
    with optimized(session=(session := Session(threads=2))):
        waiting = [queue_one() for _ in range(4)]
        session.pool.stop()  # which waits for the pool alone
        assert ran_on and threading.get_ident() not in ran_on
    expected = np.asarray(Image.open(io.BytesIO(PHOTO)).resize((9, 9))).transpose(2, 0, 1)
    assert all(np.array_equal(pixels, expected) for pixels in waiting)


def test_no_thread_is_alive_at_a_fork():
    with optimized(session=Session(threads=2)):
        waiting = [queue_one() for _ in range(4)]
        assert pool_threads()
        child = multiprocessing.get_context("fork").Process(target=np.asarray, args=waiting[-1:])
        child.start()
        assert not pool_threads()
        child.join(30)
    assert child.exitcode == 0


def test_waiting_plans_are_bounded_in_bytes(ran_on, monkeypatch):
    pytest.importorskip("simplejpeg")
    monkeypatch.setattr(jobs, "_MAX_QUEUED_BYTES", 3 * len(PHOTO))
    with optimized():
        for count in range(1, 30):
            queue_one()
            assert 0 < count - len(ran_on) <= 5


def test_on_an_accelerator_the_pool_works_during_the_step(photo_root, accelerator, monkeypatch):
    def run(plan):
        if len(finished) >= 4:  # the second batch
            assert in_step.wait(10)
        finished.append(original(plan))
        return finished[-1]

    pytest.importorskip("simplejpeg")
    loader = DataLoader(OwnFiles(photo_root), 4, pin_memory=accelerator.type == "cuda")
    expected = seeded_epoch(loader)
    original, finished, in_step = runner.run, [], threading.Event()
    seeded_epoch(ours := optimize(loader, accelerator, threads=2))  # which runs the probes
    monkeypatch.setattr(runner, "run", run)
    torch.manual_seed(0)
    batches = iter(ours)
    first = next(batches)
    assert len(finished) == 4
    in_step.set()
    assert_equal(to_cpu([first, *batches]), expected)


def test_two_iterators_may_load_at_once(photo_root, monkeypatch):
    """One begins a batch after the other has collated, and before that has left the loader."""

    def sample(image):
        if has_collated.is_set():
            has_begun.set()
        return resize(image)

    pytest.importorskip("simplejpeg")
    resize, has_collated, has_begun = usual(Resize((9, 9))), threading.Event(), threading.Event()
    loader = DataLoader(OwnFiles(photo_root, sample), 8)
    expected = list(loader)
    end_batch = Session.end_batch

    def meet(*arguments):
        if not has_collated.is_set():
            has_collated.set()
            assert has_begun.wait(30)
        return end_batch(*arguments)

    monkeypatch.setattr(Session, "end_batch", meet)
    with optimize(loader, "cpu", threads=2, background=True) as ours, ThreadPoolExecutor() as other:
        first = other.submit(list, iter(ours))
        assert has_collated.wait(30)
        assert_equal([list(ours), first.result()], [expected] * 2)


def test_a_batch_that_outlasts_close_leaves_no_thread(photo_root, monkeypatch):
    def augment(image):
        if next(calls) == 4:  # the second batch
            is_loading.set()
            assert is_closed.wait(30)
        return transform(image)

    pytest.importorskip("simplejpeg")
    monkeypatch.setattr("prefetch.engine.reader.PATIENCE_SECONDS", 0)
    is_loading, is_closed = threading.Event(), threading.Event()
    calls, transform, before = itertools.count(), training(), set(threading.enumerate())
    source = DataLoader(OwnFiles(photo_root, augment), 4)
    with optimize(source, "cpu", threads=2, background=True) as ours:
        next(batches := iter(ours))
        assert is_loading.wait(30)
    is_closed.set()
    assert eventually(lambda: set(threading.enumerate()) <= before), batches


def test_a_slow_pool_does_not_make_a_random_resize_look_fixed(photo_root, monkeypatch):
    def start(self):
        """The pool never gets a core."""

    def augment(image):
        return usual(Resize(next(sizes)), CenterCrop(8))(image)

    monkeypatch.setattr(jobs.Jobs, "start", start)
    sizes, source = itertools.count(10), DataLoader(OwnFiles(photo_root, augment), 4)
    with optimize(source, "cpu", threads=2, cache=True) as ours:
        list(ours), list(ours)
        assert (ours.stats.cache.hits, ours.stats.cache.misses) == (8, 8)


def test_a_batch_is_counted_although_no_read_follows_it(photo_root):
    source = DataLoader(folder(photo_root, Views()), 8)
    with optimize(source, "cpu", threads=2, cache=True) as ours:
        for _ in range(2):
            next(iter(ours))
        assert (ours.stats.cache.hits, ours.stats.cache.misses) == (8, 8)


def test_a_dropped_loader_leaves_no_thread(photo_root):
    before = set(pool_threads())
    next(iter(ours := optimize(DataLoader(OwnFiles(photo_root), 4), "cpu", threads=3)))
    assert set(pool_threads()) - before
    del ours
    gc.collect()
    assert eventually(lambda: set(pool_threads()) <= before)


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_fork_waits_for_the_thread_that_loads_a_kernel(monkeypatch):
    def probe():
        is_loading.set()
        time.sleep(0.2)  # A fork that did not wait would come now.
        return True

    is_loading = threading.Event()
    monkeypatch.setitem(KERNELS, "copy", KERNELS["copy"]._replace(probe=probe))
    monkeypatch.delitem(registry, "copy")
    (thread := threading.Thread(target=kernels.wait, args=["copy"])).start()
    assert is_loading.wait(30)
    if (child := os.fork()) == 0:
        os._exit("copy" not in registry)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_keeps_its_turn(photo_root, monkeypatch, threads, device):
    def run(plan):
        if getattr(plan.source, "size", None) == (67, 56):  # the sixth photo
            raise MemoryError("in a plan")
        return original(plan)

    pytest.importorskip("simplejpeg")
    original, loader = runner.run, DataLoader(OwnFiles(photo_root), 2)
    monkeypatch.setattr(runner, "run", run)
    torch.manual_seed(0)
    batches = iter(optimize(loader, device, threads=threads))
    next(batches), next(batches)
    with pytest.raises(MemoryError, match="in a plan"):
        next(batches)
    assert len(list(batches)) == 1
