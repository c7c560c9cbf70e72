"""Who uses a cache, and the cleaning up before the first user and after the last.

Each user holds the lock of a lease file. A lease that nobody holds is a killed job's. If the
last user of a temporary cache is killed, its janitor removes the cache.
"""

import os
import re
import time
from contextlib import suppress
from multiprocessing.util import Finalize

from prefetch import janitor
from prefetch.locks import is_locking, open_or_create, try_lock
from prefetch.vision.cache.machine import make_private_folder
from prefetch.vision.cache.store import Ledger, Store, matching, remove

_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.lease")


class Lease:
    """One loader's claim on a store. It ends when it is collected, or with its process.

    Workers have none: their parent's covers them.
    """

    def __init__(self, store: Store, *, temporary: bool, limit: int | None) -> None:
        self._process = os.getpid()
        self._path = f"{_lease_prefix(store, self._process)}{os.urandom(4).hex()}.lease"
        if temporary:
            janitor.after_exit(_remove_after, store.root, self._process)
        for attempts_left in (2, 1, 0):
            try:
                self._begin(store, temporary, limit)
                return
            except FileNotFoundError:  # the last user of a temporary cache has just removed it
                if not attempts_left:
                    raise

    def is_held(self) -> bool:
        return self._process == os.getpid() and os.path.exists(self._path)

    def _begin(self, store: Store, temporary: bool, limit: int | None) -> None:
        if temporary:
            make_private_folder(store.root)
        else:
            os.makedirs(store.root, exist_ok=True)
        with store.ledger() as ledger:
            live, dead = survey(store)
            descriptor = open_or_create(self._path, os.O_EXCL)
            # Unlike atexit, this also runs in a rank that multiprocessing started, never in a
            # forked worker, and with a negative priority after the workers have been stopped.
            Finalize(self, _end, (store, self._path, descriptor, temporary), exitpriority=-1)
            try_lock(descriptor)
            if not live:
                if temporary:
                    store.clear(ledger)
                elif dead or _needs_tidying(store, ledger, limit):
                    _tidy(store, ledger, limit)
                # The file system's clock, which also dates the entries.
                ledger.refused, ledger.run_start = 0, os.fstat(descriptor).st_mtime_ns
                _delete(dead)


def _lease_prefix(store: Store, process: int) -> str:
    return os.path.join(store.root, f"{process:08x}")


def survey(store: Store) -> tuple[list[str], list[str]]:
    """The leases of running users, and those of killed ones."""
    live: list[str] = []
    dead: list[str] = []
    for lease in matching(store.root, _LEASE_NAME):
        with suppress(FileNotFoundError), open(lease, "rb") as file:
            (dead if try_lock(file.fileno(), shared=True) else live).append(lease.path)
    return live, dead


def _needs_tidying(store: Store, ledger: Ledger, limit: int | None) -> bool:
    if ledger.refused or (limit is not None and ledger.size > limit):
        return True
    counted = os.stat(store.ledger_path).st_mtime_ns
    return not (shards := store.shards()) or any(s.stat().st_mtime_ns > counted for s in shards)


def _tidy(store: Store, ledger: Ledger, limit: int | None) -> None:
    """Count anew, and give the last run the room it lacked from entries that it did not use."""
    entries = sorted(store.keeping_lock(store.entries()))
    ledger.size = sum(entry.size for entry in entries)
    wanted_size = ledger.size - ledger.refused
    for entry in store.keeping_lock(entries):
        is_in_the_way = entry.last_used < ledger.run_start and ledger.size > wanted_size
        if not is_in_the_way and (limit is None or ledger.size <= limit):
            break
        remove(ledger, entry.path, entry.size)


def _end(store: Store, path: str, descriptor: int, temporary: bool) -> None:
    os.close(descriptor)
    _delete([path])
    if temporary and not is_locking(store.ledger_path):  # else another user was interrupted
        _remove_if_unused(store)


def _remove_after(root: str, process: int) -> None:
    """The janitor's task: remove a temporary cache, if `process` was its last user."""
    make_private_folder(root)  # which raises if another user has taken the name since
    store = Store(root)
    # A dying process may close its pipe to the janitor well before its leases.
    while any(lease.startswith(_lease_prefix(store, process)) for lease in survey(store)[0]):
        time.sleep(0.1)
    _remove_if_unused(store)


def _remove_if_unused(store: Store) -> None:
    with suppress(OSError):
        with store.ledger() as ledger:
            live, dead = survey(store)
            if live:
                return
            store.clear(ledger)
            _delete([*dead, store.ledger_path])
            if os.name != "nt":  # under the lock, or a waiting worker would make a new ledger
                os.rmdir(store.root)
                return
        os.unlink(store.ledger_path)  # Windows cannot delete an open file, ours or a new user's.
        os.rmdir(store.root)


def _delete(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
