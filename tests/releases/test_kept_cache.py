"""The images that a release has put into a kept cache still hit. See cases.py."""

import json
import os
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from prefetch import optimize
from prefetch.vision.cache import origin
from tests.releases import cases
from tests.support import assert_same

# Where those releases have these in an entry. The checksum covers all that follows it.
CHECKSUM, KEY, DIGEST = slice(16, 24), slice(24, 40), slice(40, 56)


@pytest.fixture(params=["607bfb9", "0cd72e8_cache"])
def archive_name(request):
    return request.param


@pytest.fixture
def folder(tmp_path, archive_name):
    """The archive, with each entry under the key that its release would have given it here.

    A key names the image's absolute path and the decoders' versions. All else stays as it is.
    """
    with zipfile.ZipFile(Path(__file__).with_name(f"{archive_name}.zip")) as archive:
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
def test_it_serves_the_plain_loaders_batches(folder, archive_name, reader):
    def epoch(loader):
        torch.manual_seed(0)
        return list(loader)

    loader = optimize(cases.reading(reader, folder), "cpu", cache=folder / "cache")
    assert_same(epoch(loader), epoch(cases.reading(reader, folder)))
    if (archive_name, reader) != ("607bfb9", "validation"):  # whose resized images have other bits
        assert (loader.stats.cache.hits, loader.stats.cache.misses) == (2, 0)
    hits = loader.stats.cache.hits
    assert_same(epoch(loader), epoch(cases.reading(reader, folder)))
    assert loader.stats.cache.hits == hits + 2


@pytest.mark.parametrize("archive_name", ["0cd72e8_cache"])
@pytest.mark.parametrize("reader", ["training", "validation"])
def test_its_hits_soon_open_no_file(folder, reader, monkeypatch):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    loader = optimize(cases.reading(reader, folder), "cpu", cache=folder / "cache")
    list(loader)
    monkeypatch.setattr(origin.EncodedFile, "_read", lambda _: pytest.fail("read the file"))
    list(loader)
    assert loader.stats.cache.hits == 4
