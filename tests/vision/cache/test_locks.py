"""A suspended job holds nobody up, busy ones lose nothing, and the locks work on NFS."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from prefetch import locks
from prefetch.cli import main
from prefetch.vision.cache import Encoded, open_cache
from prefetch.vision.cache import store as stores
from tests.vision.cache.pipelines import load, size_of_entries

pytestmark = pytest.mark.timeout(30)


def save(cache, *numbers):
    for number in numbers:
        cache.save(Encoded(b"%d" % number), "rgb", np.zeros(9))


def held(cache, *numbers):
    return [n for n in numbers if load(cache, Encoded(b"%d" % n), "rgb") is not None]


@contextmanager
def suspended_holder(store):
    """To others, a descriptor that holds the lock and does nothing is a suspended job."""
    with open(store.ledger_path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def clock(monkeypatch):
    """The time of those who wait for a lock, which passes only as they sleep."""

    def sleep(seconds):
        clock.now += seconds
        clock.meanwhile()

    clock = SimpleNamespace(now=0, meanwhile=bool, sleep=sleep, monotonic=lambda: clock.now)
    monkeypatch.setattr(locks, "time", clock)
    return clock


def test_writes_wait_once_are_skipped_and_go_on_later(kept, clock):
    save(cache := open_cache(kept, None), 0)
    with suspended_holder(cache.store):
        save(cache, *range(1, 50))
        assert held(cache, *range(50)) == [0]
    assert locks.PATIENCE < clock.now < 1.1 * locks.PATIENCE
    save(cache, 1)
    assert held(cache, 1) == [1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_loader_that_starts_reads_at_once_and_writes_later(kept, clock, is_temporary):
    save(first := open_cache(is_temporary or kept, None), 0)
    with suspended_holder(first.store):
        second = open_cache(is_temporary or kept, None)
        for number in range(1, 50):
            save(second, number)
            second.supervise({})
        assert held(second, *range(50)) == [0]
    assert clock.now < 1.1 * locks.PATIENCE
    second.supervise({})
    save(second, 1)
    assert held(second, 1) == [1]


def test_a_worker_that_starts_meanwhile_writes_later(kept, clock):
    first = open_cache(kept, None)
    with suspended_holder(first.store):
        workers_copy = pickle.loads(pickle.dumps(open_cache(kept, None)))
    save(workers_copy, 0)
    assert held(first, 0) == [0]


def test_a_job_ends_and_the_next_cleans_up(temporary, clock):
    save(cache := open_cache(True, None), 0)
    with suspended_holder(store := cache.store):
        del cache
    assert size_of_entries(store) > 0
    left = held(open_cache(True, None), 0)
    assert left == [] and list(temporary.iterdir()) == []


def test_the_command_shows_the_cache_and_says_why_it_cannot_clear(kept, clock, capsys):
    save(cache := open_cache(kept, None), 0)
    with suspended_holder(cache.store):
        assert main(["cache", str(kept)]) == 0 and clock.now == 0
        assert main(["cache", "--clear", str(kept)]) == 2
    assert "may be suspended" in " ".join(capsys.readouterr().err.split())
    assert held(cache, 0) == [0]


def test_a_holder_that_makes_progress_is_waited_for(kept, clock):
    cache = open_cache(kept, None)
    with open(cache.store.ledger_path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)

        def work():
            os.utime(file.name, (0, int(clock.now)))
            if clock.now > 3 * locks.PATIENCE:
                fcntl.flock(file, fcntl.LOCK_UN)

        clock.meanwhile = work
        save(cache, 0)
    assert held(cache, 0) == [0]


@pytest.mark.parametrize("job", ["recount", "tidy", "clear"])
def test_a_long_job_under_the_lock_shows_its_progress(kept, monkeypatch, job):
    save(cache := open_cache(kept, None), *range(8))
    store, touched = cache.store, []
    del cache
    monkeypatch.setattr(stores, "_SIGN_OF_LIFE_EVERY", 2)
    monkeypatch.setattr(os, "utime", touched.append)
    if job == "tidy":
        open_cache(kept, 1)
    else:
        if job == "recount":
            os.unlink(store.ledger_path)
        with store.ledger() as ledger:
            if job == "clear":
                store.clear(ledger)
    assert touched == [store.ledger_path] * (8 if job == "tidy" else 4)


def test_busy_workers_lose_no_entry(kept):
    cache, kind = open_cache(kept, None), multiprocessing.get_context("fork").Process
    writers = [kind(target=save, args=(cache, *range(n, 400, 8))) for n in range(8)]
    with cache.store.ledger():  # so that all of them have to wait
        for writer in writers:
            writer.start()
        time.sleep(0.02)
    for writer in writers:
        writer.join()
    assert len(held(cache, *range(400))) == 400
    assert cache.figures({}).size == size_of_entries(cache.store) == 400 * 4096


@pytest.mark.filterwarnings("error")
def test_on_nfs_a_second_loader_writes_and_a_killed_one_is_noticed(kept, monkeypatch):
    def flock(descriptor, operation, flock=fcntl.flock):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and is_read_only:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    first, second = open_cache(kept, None), open_cache(kept, None)
    save(second, 0)
    assert held(first, 0) == [0] and len(list(kept.glob("*/*.lease"))) == 2
    del first, second
    (killed := next(kept.iterdir()) / f"{0:016x}.lease").touch()
    open_cache(kept, None)
    assert not killed.exists()
