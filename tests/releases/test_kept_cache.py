"""The images that 607bfb9 decoded into a kept cache still hit. See cases.py."""

import json
import os
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from prefetch import optimize
from tests.releases import cases
from tests.support import assert_same

# Where 607bfb9 has these in an entry. The checksum covers all that follows it.
CHECKSUM, KEY, DIGEST = slice(16, 24), slice(24, 40), slice(40, 56)


@pytest.fixture
def folder(tmp_path):
    """The archive, with each entry under the key that 607bfb9 would have given it here.

    A key names the image's absolute path and the decoders' versions. All else stays as it is.
    """
    with zipfile.ZipFile(Path(__file__).with_name("607bfb9.zip")) as archive:
        archive.extractall(tmp_path)
    written = json.loads((tmp_path / "keys.json").read_text())
    store = tmp_path / "cache" / "prefetch-cache-v1"
    for path in list(store.glob("*/*.pixels")):
        content = bytearray(path.read_bytes())
        path.unlink()
        recipe, image = (written["keys"][content[KEY].hex()][part] for part in ("recipe", "path"))
        for then, now in zip(written["versions"], cases.library_versions(), strict=True):
            recipe = recipe.replace(then, now)
        origin = content[DIGEST] if image is None else os.fsencode(tmp_path / image)
        content[KEY] = key = xxh3_128_digest(b"1\0%b\0%b" % (recipe.encode(), origin))
        content[CHECKSUM] = struct.pack("<Q", xxh3_64_intdigest(content[KEY.start :]))
        (shard := store / key.hex()[:2]).mkdir(exist_ok=True)
        (shard / f"{key.hex()[2:]}.pixels").write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("reader", cases.READERS)
def test_it_serves_the_plain_loaders_batches(folder, reader):
    def epoch(loader):
        torch.manual_seed(0)
        return list(loader)

    loader = optimize(cases.reading(reader, folder), "cpu", cache=folder / "cache")
    assert_same(epoch(loader), epoch(cases.reading(reader, folder)))
    if reader != "validation":  # for which 607bfb9 kept the resized images, with other bits
        assert (loader.stats.cache.hits, loader.stats.cache.misses) == (2, 0)
    hits = loader.stats.cache.hits
    assert_same(epoch(loader), epoch(cases.reading(reader, folder)))
    assert loader.stats.cache.hits == hits + 2
