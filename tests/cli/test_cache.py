import os
from argparse import Namespace

import numpy as np

from prefetch.cli import cache as command
from prefetch.vision.cache import Encoded, open_cache
from prefetch.vision.cache.entry import PACKED
from tests.vision.cache.pipelines import load


def test_a_cache_is_shown_and_cleared_and_other_files_stay(prefetch, tmp_path):
    cache = open_cache(tmp_path, 8192)
    for content in (b"a", b"b", b"c"):
        cache.save(Encoded(content), "rgb", np.zeros(9))
    shard = next(tmp_path.glob("*/??"))
    (tmp_path / "prefetch-cache-v99").mkdir()
    others = [folder / "mine" for folder in (tmp_path, shard, tmp_path / "prefetch-cache-v99")]
    for other in others:
        other.write_text("mine")

    document = prefetch("cache --json", tmp_path).document
    expected = {"entries": 2, "bytes": 8192, "was_full": True, "running_loaders": 1}
    assert document.items() >= expected.items()
    shown = prefetch("cache", tmp_path).output
    assert "8.2 kB, which was too small" in shown and "v99 is another version's" in shown

    status, shown, _ = prefetch("cache --clear", tmp_path)
    assert status == 0 and "Cleared 8.2 kB" in shown and "holds no cached images" in shown
    assert all(other.exists() for other in others) and not list(tmp_path.rglob("*.pixels"))
    cache.save(Encoded(b"c"), "rgb", np.zeros(9))
    assert load(cache, Encoded(b"c"), "rgb") is not None


def test_the_share_of_packed_entries_is_shown(prefetch, tmp_path):
    cache = open_cache(tmp_path, None)
    for number, metadata in enumerate((PACKED, PACKED, PACKED, b"")):
        cache.save(Encoded(b"%d" % number), "rgb", np.zeros(9), metadata)
    assert prefetch("cache --json", tmp_path).document["packed_share"] == 0.75
    assert "75% of them" in prefetch("cache", tmp_path).output


def test_a_folder_without_a_cache(prefetch, tmp_path):
    assert "holds no cached images" in prefetch("cache --clear", tmp_path).output
    assert list(tmp_path.iterdir()) == []
    status, _, errors = prefetch("cache", tmp_path / "missing")
    assert status == 2 and "is not a folder" in errors


def test_the_temporary_cache_is_shown_and_cleared(prefetch, tmp_path, monkeypatch):
    for module in ("prefetch.vision.cache.cache", "prefetch.cli.cache"):
        monkeypatch.setattr(f"{module}.temporary_folder", lambda: str(tmp_path))
    cache = open_cache(True, None)
    cache.save(Encoded(b"a"), "rgb", np.zeros(9))
    (tmp_path / "prefetch-cache-v1-54321").mkdir()  # another user's

    document = prefetch("cache --json", tmp_path).document
    expected = {"temporary": True, "entries": 1, "running_loaders": 1, "other_versions": []}
    assert document.items() >= expected.items()
    assert command.run(Namespace(folder=None, clear=False), print) == document

    os.chmod(cache.store.root, 0o777)
    status, _, errors = prefetch("cache --clear", tmp_path)
    assert status == 2 and "not private" in errors
    os.chmod(cache.store.root, 0o700)
    shown = prefetch("cache --clear", tmp_path).output
    assert (
        "temporary cache" in shown and "Cleared 4.1 kB" in shown and not list(cache.store.entries())
    )
