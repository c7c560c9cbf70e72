"""The threads that run plans and read ahead: how they end, and how they meet a fork."""

import os
import threading

import pytest

from prefetch.compiled.registry import registry
from prefetch.vision.pool import Pool

pytestmark = pytest.mark.timeout(60, method="thread")  # A fork's hooks swallow an alarm's error.


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tested")]


def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    alive = threads()
    os.waitpid(child, 0)
    return alive


@pytest.fixture
def joins(monkeypatch):
    """Released whenever a thread begins to wait for another."""
    joins, join = threading.Semaphore(0), threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda *given: joins.release() or join(*given))
    return joins


def test_it_starts_again_after_a_stop():
    pool = Pool(2, "tested")
    for _ in range(2):
        future = pool.submit(abs, -1)
        pool.stop()
        assert future.result(0) == 1 and not threads()


def test_one_of_its_own_threads_may_stop_it():
    """A finalizer runs on whichever thread sets off the collector."""
    pool = Pool(1, "tested")
    assert pool.submit(pool.stop).exception() is None
    for thread in threads():
        thread.join()


def test_work_is_left_to_the_caller_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Pool(1, "tested").submit(abs, -1) is None


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_fork_waits_for_a_pool_that_another_thread_is_stopping(joins):
    pool, may_end = Pool(1, "tested"), threading.Event()
    pool.submit(may_end.wait)
    threading.Thread(target=pool.stop).start()
    joins.acquire()
    threading.Thread(target=lambda: (joins.acquire(timeout=10), may_end.set())).start()
    assert not fork()


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_fork_lets_the_pool_have_the_kernels_lock_first(joins):
    def work():
        joins.acquire()
        with registry.lock:
            return "done"

    pool = Pool(1, "tested")
    future = pool.submit(work)
    assert not fork() and future.result(0) == "done"
