"""A folder with one file for each entry, and a ledger that keeps their total within a budget."""

import errno
import os
import re
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_digest

from prefetch.locks import locked, open_or_create

_BLOCK = 4096
_SIGN_OF_LIFE_EVERY = 64  # entries
_SHARD_NAME = re.compile(r"[0-9a-f]{2}")
_ENTRY_NAME = re.compile(r"[0-9a-f]{30}\.pixels")
_LEDGER = struct.Struct("<4q")


@dataclass
class Ledger:
    """Totals that all processes share. A run lasts from the first user's start to the last's end.

    Attributes:
        size: Bytes that the entries take on disk.
        budget: That of the latest user, for display.
        refused: Bytes that this run had no room for.
        run_start: In nanoseconds. Entries that this run has used were modified no earlier.
    """

    size: int = 0
    budget: int = 0
    refused: int = 0
    run_start: int = 0

    def pack(self) -> bytes:
        fields = _LEDGER.pack(self.size, self.budget, self.refused, self.run_start)
        return fields + xxh3_64_digest(fields)

    @classmethod
    def unpack(cls, content: bytes) -> "Ledger | None":
        fields, checksum = content[: _LEDGER.size], content[_LEDGER.size : _LEDGER.size + 8]
        return cls(*_LEDGER.unpack(fields)) if checksum == xxh3_64_digest(fields) else None


class Listed(NamedTuple):
    last_used: int
    size: int
    path: str


class Store:
    """The files under `root`. It holds no state in memory, so any thread or process may call it.

    Entries are created and deleted under the ledger's lock, and read and filled without it.
    What needs the lock raises `TimeoutError` while a suspended job holds it.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.ledger_path = os.path.join(root, "ledger")

    def path_of(self, key: bytes) -> str:
        name = key.hex()
        return f"{self.root}{os.sep}{name[:2]}{os.sep}{name[2:]}.pixels"

    def key_at(self, path: str) -> bytes:
        return bytes.fromhex("".join(path.removesuffix(".pixels").split(os.sep)[-2:]))

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Lock the ledger, and save the block's changes. A lost ledger is counted anew."""
        with locked(self.ledger_path) as descriptor:
            content = os.read(descriptor, 64)
            ledger = Ledger.unpack(content) or Ledger(self._recount())
            try:
                yield ledger
            finally:
                if (changed := ledger.pack()) != content:
                    os.lseek(descriptor, 0, os.SEEK_SET)
                    os.write(descriptor, changed)

    def peek(self) -> Ledger:
        """The ledger as it is now, with no lock and no write."""
        with suppress(OSError), open(self.ledger_path, "rb") as file:
            return Ledger.unpack(file.read(64)) or Ledger()
        return Ledger()

    def has_room(self, key: bytes, size: int, budget: int) -> bool:
        with self.ledger() as ledger:
            return _admit(ledger, on_disk(size), self.path_of(key), budget)

    def create(self, key: bytes, size: int, budget: int) -> BinaryIO | None:
        """A file of `size` to fill, in the place of any older one. None if there is no room."""
        path = self.path_of(key)
        with self.ledger() as ledger:
            if not _admit(ledger, on_disk(size), path, budget):
                return None
            self._leave_disk_space(size)
            try:
                descriptor = open_or_create(path, os.O_EXCL)
            except (FileExistsError, FileNotFoundError) as error:
                if isinstance(error, FileExistsError):
                    remove(ledger, path, _size_at(path))
                else:
                    os.mkdir(os.path.dirname(path))
                descriptor = open_or_create(path, os.O_EXCL)
            try:
                os.ftruncate(descriptor, size)  # so that a count agrees with the ledger at once
            except OSError:
                os.close(descriptor)
                os.unlink(path)
                raise
            ledger.size += on_disk(size)
            return open(descriptor, "wb", buffering=_BLOCK)

    def discard(self, key: bytes) -> None:
        path = self.path_of(key)
        with self.ledger() as ledger:
            remove(ledger, path, _size_at(path))

    def clear(self, ledger: Ledger) -> int:
        """Delete every entry, and return the bytes that they took."""
        freed = 0
        for entry in self.keeping_lock(self.entries()):
            remove(ledger, entry.path, entry.size)
            freed += entry.size
        for shard in self.shards():
            with suppress(OSError):  # somebody else's file is in it
                os.rmdir(shard)
        ledger.size = ledger.refused = 0
        return freed

    def shards(self) -> list[os.DirEntry[str]]:
        return [s for s in matching(self.root, _SHARD_NAME) if s.is_dir(follow_symlinks=False)]

    def entries(self) -> Iterator[Listed]:
        for shard in self.shards():
            for file in matching(shard.path, _ENTRY_NAME):
                with suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    yield Listed(status.st_mtime_ns, on_disk(status.st_size), file.path)

    def keeping_lock(self, entries: Iterable[Listed]) -> Iterator[Listed]:
        """Yield `entries`, and touch the locked ledger often enough that no waiter times out."""
        for index, entry in enumerate(entries, 1):
            if index % _SIGN_OF_LIFE_EVERY == 0:
                os.utime(self.ledger_path)
            yield entry

    def _recount(self) -> int:
        return sum(entry.size for entry in self.keeping_lock(self.entries()))

    def _leave_disk_space(self, size: int) -> None:
        """The job needs the rest of the disk for its checkpoints."""
        disk = shutil.disk_usage(self.root)
        if disk.free - size < min(disk.total // 20, 2 * 10**9):
            raise OSError(errno.ENOSPC, "The disk is nearly full")


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def matching(folder: str, name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        return [item for item in listing if name.fullmatch(item.name)]
    return []


def remove(ledger: Ledger, path: str, size: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
    ledger.size = max(ledger.size - size, 0)


def _size_at(path: str) -> int:
    try:
        return on_disk(os.lstat(path).st_size)
    except FileNotFoundError:
        return 0


def _admit(ledger: Ledger, size: int, path: str, budget: int) -> bool:
    """Whether an entry fits in the place of what is at `path`. The ledger notes a refusal."""
    if ledger.size + size <= budget:
        return True
    growth = size - _size_at(path)
    if growth > 0 and ledger.size + growth > budget:
        ledger.refused += growth
        return False
    return True
