"""The store by itself: format, identity, budget and lifetime."""

import os
import pickle
import shutil
import stat
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from prefetch.sizes import parse_size
from prefetch.vision.cache import Encoded, EncodedFile, entry, machine, open_cache
from tests.vision.cache.pipelines import load, size_of_entries

TICK = 0.02  # longer than one of the file system's clock
BLOCK = 4096


def origin(number):
    return Encoded(b"%d" % number)


def fill(cache, numbers, recipe="rgb"):
    """Look up one block's worth of pixels for each number. Returns those that missed."""
    missed = []
    for number in numbers:
        if (found := load(cache, origin(number), recipe)) is None:
            cache.save(origin(number), recipe, np.full(1000, number, np.int32))
            missed.append(number)
        else:
            assert (found == number).all()
    return missed


def run(folder, size, numbers, recipe="rgb"):
    time.sleep(TICK)
    return fill(open_cache(folder, size), numbers, recipe)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *((dtype, (5, 7, 3)) for dtype in ("u1", "<u2", ">u2", "i4", "f4", "?")),
        *(("f4", shape) for shape in ((0,), (1, 1), (2, 3, 4, 5))),
    ],
)
def test_an_entry_comes_back_as_it_was(dtype, shape):
    cache, pixels = open_cache(True, None), (np.random.rand(*shape) * 200).astype(dtype).T
    cache.save(origin(0), "rgb", pixels, b"notes")
    for _ in range(2):
        found = load(cache, origin(0), "rgb")
        np.testing.assert_array_equal(found, pixels, strict=True)
        assert cache.find(origin(0), "rgb").metadata == b"notes" and found.flags.aligned
        found[...] = 1


def test_a_band_is_read_and_checked_without_the_rest():
    cache, pixels = open_cache(True, None), np.random.randint(256, size=300_000, dtype=np.uint8)
    cache.save(origin(0), "rgb", pixels)
    found = cache.find(origin(0), "rgb")
    with open(found.path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(bytes([pixels[-1] ^ 1]))
    for start, stop in [(0, 1), (32_767, 32_769), (65_536, 98_304), (100_001, 294_912)]:
        assert (cache.read(found, start, stop)[start:stop] == pixels[start:stop]).all()
    assert cache.read(found, 290_000, 294_913) is None and cache.read(found) is None


def test_without_the_calls_that_windows_lacks(monkeypatch):
    monkeypatch.delattr(os, "preadv")
    assert fill(open_cache(True, None), [0, 0]) == [0]


def test_python_objects_are_never_stored():
    cache = open_cache(True, None)
    cache.save(origin(0), "rgb", np.array([print]))
    assert size_of_entries(cache.store) == 0


def test_any_damage_is_a_miss():
    cache, pixels = open_cache(True, None), np.arange(40, dtype=np.uint8)
    cache.save(origin(0), "rgb", pixels, b"notes")
    cache.save(origin(1), "rgb", pixels + 1, b"notes")
    path, other = (cache.store.path_of(entry.key_of(origin(n).name, "rgb")) for n in (0, 1))
    with open(path, "rb") as first, open(other, "rb") as second:
        good, misplaced = first.read(), second.read()
    assert np.array_equal(load(cache, origin(0), "rgb"), pixels)
    damaged = [misplaced, good + b"\0", pickle.dumps(pixels)]
    for at in range(16, len(good)):  # past the stamp, which only saves reading the origin
        damaged += [good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]]
        damaged.append(good[:at].ljust(len(good), b"\0"))  # as after a power loss
    for content in damaged:
        with open(path, "r+b") as file:
            file.write(content)
            file.truncate()
        assert load(cache, origin(0), "rgb") is None


def test_an_old_file_is_not_read_and_a_young_one_is(tmp_path, monkeypatch):
    def is_read():
        file = EncodedFile(tmp_path / "a")
        assert load(cache, file, "rgb") is not None
        return file._data is not None

    (tmp_path / "a").write_bytes(b"one")
    cache = open_cache(True, None)
    cache.save(EncodedFile(tmp_path / "a"), "rgb", np.zeros(3))
    assert [is_read(), is_read()] == [True, True]
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", 0)
    assert [is_read(), is_read()] == [True, False]
    time.sleep(TICK)
    (tmp_path / "a").touch()
    assert [is_read(), is_read()] == [True, False]


def test_a_change_within_one_tick_of_the_clock_is_noticed(tmp_path, monkeypatch):
    path, cache = tmp_path / "a", open_cache(True, None)
    path.write_bytes(b"one")
    first = path.stat()
    monkeypatch.setattr("prefetch.vision.cache.origin.current_status", lambda _: first)
    cache.save(EncodedFile(path), "rgb", np.zeros(3))
    assert load(cache, EncodedFile(path), "rgb") is not None
    path.write_bytes(b"two")
    assert load(cache, EncodedFile(path), "rgb") is None


def test_a_file_replaced_while_it_is_decoded(tmp_path, settled):
    path, cache = tmp_path / "a", open_cache(True, None)
    path.write_bytes(b"one")
    file = EncodedFile(path)
    pixels = np.frombuffer(file.data, np.uint8)
    time.sleep(TICK)
    path.write_bytes(b"two")
    cache.save(file, "rgb", pixels)
    assert load(cache, EncodedFile(path), "rgb") is None


def test_an_open_file_is_read_without_moving_it(tmp_path):
    (tmp_path / "a").write_bytes(b"content")
    with open(tmp_path / "a", "rb", buffering=0) as opened:
        opened.read(2)
        file = EncodedFile(opened.name, opened)
        assert (file.data, opened.read()) == (b"content", b"ntent")


def test_threads_share_one_budget(kept):
    cache = open_cache(kept, 50 * BLOCK)
    threads = [
        threading.Thread(target=fill, args=(cache, range(n, n + 60))) for n in (0, 0, 30, 60)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cache.figures({}).size == size_of_entries(cache.store) == 50 * BLOCK


def test_a_full_cache_keeps_what_is_in_use(kept):
    assert len(run(kept, 4 * BLOCK, range(8))) == 8
    for _ in range(3):
        assert run(kept, 4 * BLOCK, reversed(range(8))) == [7, 6, 5, 4]


def test_unused_entries_give_way_between_runs_as_far_as_needed(kept):
    run(kept, 6 * BLOCK, range(6))
    assert run(kept, 6 * BLOCK, [0, 10, 11]) == [10, 11]
    assert run(kept, 6 * BLOCK, [0, 10, 11]) == [10, 11]
    assert run(kept, 6 * BLOCK, [0, 10, 11]) == []
    assert len(run(kept, 6 * BLOCK, range(1, 6))) == 2


def test_nothing_is_evicted_while_anybody_uses_the_cache(kept):
    run(kept, 2 * BLOCK, [0, 1])
    time.sleep(TICK)
    running = open_cache(kept, 2 * BLOCK)
    assert fill(running, [2, 3]) == run(kept, BLOCK, [2, 3]) == [2, 3]
    assert fill(running, [0, 1]) == []


def test_a_smaller_budget_shrinks_a_kept_cache(kept):
    run(kept, None, range(6))
    assert size_of_entries(open_cache(kept, 2 * BLOCK).store) == 2 * BLOCK


@pytest.mark.parametrize("lost", ["ledger", "??/*"])
def test_the_size_is_counted_anew_after_a_deletion(kept, lost):
    run(kept, None, range(6))
    time.sleep(TICK)
    next(kept.glob(f"*/{lost}")).unlink()
    assert open_cache(kept, None).figures({}).size == (6 if lost == "ledger" else 5) * BLOCK


def test_a_temporary_cache_is_private_and_goes_with_its_last_user(temporary):
    first = open_cache(True, None)
    second = pickle.loads(pickle.dumps(first))
    second.attach()
    fill(first, [0])
    (root,) = temporary.iterdir()
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    del first
    assert fill(second, [0]) == []
    del second
    assert list(temporary.iterdir()) == []


@pytest.mark.timeout(10)
def test_a_user_may_be_collected_while_another_holds_the_lock():
    garbage, cache = open_cache(True, None), open_cache(True, None)
    with cache.store.ledger():
        del garbage
    assert fill(cache, [0, 0]) == [0]


@pytest.mark.parametrize("fault", ["open to all", "another's", "a link"])
def test_a_temporary_folder_that_is_not_private_is_not_used(temporary, kept, monkeypatch, fault):
    run(kept, None, [0])
    planted, root = next(kept.iterdir()), open_cache(True, None).store.root
    planted.chmod(0o777 if fault == "open to all" else 0o700)
    (os.symlink if fault == "a link" else shutil.copytree)(planted, root)
    if fault == "another's":
        monkeypatch.setattr(machine, "USER_ID", machine.USER_ID + 1)
    with pytest.warns(RuntimeWarning, match="not private"):
        cache = open_cache(True, None)
    assert fill(cache, [0, 1]) == [0, 1]
    assert size_of_entries(cache.store) == BLOCK


def test_a_temporary_cache_avoids_a_folder_in_ram(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert machine.temporary_folder() == str(tmp_path)
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="tmpfs"))
    assert machine.temporary_folder() != str(tmp_path)


@pytest.mark.parametrize(
    ("groups", "limits", "free", "expected"),
    [
        ("0::/", {"memory.max": "max"}, 9000, 500),
        ("0::/", {}, 300, 200),
        ("0::/job/step", {"job/memory.max": "600", "job/step/memory.max": "max"}, 9000, 300),
        ("0::/job", {"job/memory.high": "500"}, 9000, 250),
        ("4:memory:/unmounted\n1:cpu:/", {"memory/memory.limit_in_bytes": "200"}, 9000, 100),
    ],
)
def test_the_default_budget(tmp_path, monkeypatch, groups, limits, free, expected):
    for name, text in (limits | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("prefetch.limits._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("prefetch.limits._CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert machine.default_budget(str(tmp_path), held=100) == expected


def test_sizes():
    sizes = {"40GB": 40e9, "1.5 TiB": 1.5 * 2**40, "512m": 512e6, "7": 7, 2e9: 2e9, np.int64(5): 5}
    assert {size: parse_size(size) for size in sizes} == sizes


@pytest.mark.parametrize(
    ("cache", "size", "message"),
    [
        *((True, size, "such as '40GB'") for size in ("lots", "-1GB", -1, 0.5, True, np.nan, [1])),
        (1, None, "True, False or a folder"),
        ("", None, "empty path"),
        (__file__, None, "is a file"),
    ],
)
def test_bad_options_name_the_fix(cache, size, message):
    with pytest.raises((TypeError, ValueError, NotADirectoryError), match=message):
        open_cache(cache, size)
