"""A temporary cache goes with its last user, however that ends."""

import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest

from prefetch.vision.cache import Encoded, open_cache
from tests.support import eventually

FORK = multiprocessing.get_context("fork")
PATIENCE = 60  # seconds for the janitor, which has to import the package
_kept = []


def fill_a_cache(number=0):
    _kept.append(cache := open_cache(True, None))
    cache.save(Encoded(b"%d" % number), "rgb", np.zeros(9))


def start_user():
    """A program that uses the cache, with a process group of its own."""

    def run():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        fill_a_cache()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not psutil.Process().children()
        is_ready.set()
        time.sleep(PATIENCE)

    is_ready = FORK.Event()
    (program := FORK.Process(target=run, daemon=True)).start()
    assert is_ready.wait(PATIENCE)
    return program


def janitor_of(program):
    """The process that reads from a pipe of the program's."""
    folder = f"/proc/{program.pid}/fd"
    pipes = {os.readlink(f"{folder}/{name}") for name in os.listdir(folder)}
    own = {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    pipes -= {os.path.basename(path) for path in own}
    (found,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if "".join(process.info["cmdline"] or ()).endswith("janitor.py")
        and os.path.basename(os.path.realpath(f"/proc/{process.pid}/fd/0")) in pipes
    )
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_empty(folder):
    return not os.listdir(folder)


@pytest.mark.skipif(not psutil.LINUX, reason="finds the janitor in /proc")
def test_it_outlasts_one_killed_job_and_goes_with_the_last(temporary):
    first, last = start_user(), start_user()
    janitors = janitor_of(first), janitor_of(last)
    os.killpg(first.pid, signal.SIGKILL)
    assert eventually(lambda: has_ended(janitors[0]), PATIENCE)
    assert len(list(temporary.rglob("*.pixels"))) == 1

    janitors[1].terminate()  # as a scheduler does to every process of a job
    last.terminate()
    assert eventually(lambda: has_ended(janitors[1]), PATIENCE) and is_empty(temporary)
    first.join()
    last.join()
    assert (first.exitcode, last.exitcode) == (-signal.SIGKILL, -signal.SIGTERM)


def test_it_goes_with_a_pool(temporary):
    with FORK.Pool(1) as pool:
        pool.map(fill_a_cache, range(2))
        assert len(list(temporary.rglob("*.pixels"))) == 2
    assert eventually(lambda: is_empty(temporary), PATIENCE)
