"""For each check of the readers of entries, an entry that no other check refuses."""

import os
import struct

import numpy as np
import pytest
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from prefetch.compiled.registry import registry
from prefetch.vision import formats, kernels
from prefetch.vision.cache import Encoded, EncodedFile, entry, open_cache
from prefetch.vision.cache.file import CachedFile, Decoding
from prefetch.vision.cache.notes import WHOLE, Notes, notes_of
from prefetch.vision.cache.policy import CachePolicy
from tests.vision.formats.support import pillows_pixels
from tests.vision.images.support import encode, photo

pytest.importorskip("simplejpeg")

KEY, BAND = b"k" * 16, 1 << 15
BODY = np.random.default_rng(0).bytes(BAND + 100) + bytes(100)


def content_of(key=KEY, dtype=0, layout=1, metadata=b"notes"):
    """An entry as the format has it, with right checksums. Layout 0 is that of earlier releases."""
    header = key, bytes(16), len(metadata), dtype, 1, len(BODY), 0, 0, 0, layout
    head = struct.pack("<16s16sIBB4IH", *header) + metadata
    if layout == 1:
        head += xxh3_64_digest(BODY[:BAND]) + xxh3_64_digest(BODY[BAND:])
    head += bytes(-(24 + len(head)) % 16)
    checksum = xxh3_64_intdigest(head if layout == 1 else head + BODY)
    return struct.pack("<16xQ", checksum) + head + BODY


@pytest.fixture
def head_of(tmp_path):
    def head_of(content, owner=None):
        (tmp_path / "entry").write_bytes(content)
        return entry.read_head(str(tmp_path / "entry"), KEY, owner)

    return head_of


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("metadata", [b"notes", b"long" * 2000], ids=["short", "long"])
def test_each_layout_is_read(head_of, layout, metadata):
    found = head_of(content_of(layout=layout, metadata=metadata))
    assert found.metadata == metadata and found.read().tobytes() == BODY
    assert found.read(BAND, BAND + 9)[BAND : BAND + 9].tobytes() == BODY[BAND : BAND + 9]


REFUSED_HEADS = {
    "no room for the header": content_of()[:79],
    "another key": content_of(key=b"x" * 16),
    "a later release's dtype": content_of(dtype=len(entry._DTYPES)),
    "a later release's layout": content_of(layout=2),
    "a byte too few": content_of(layout=0)[:-1],
    "a byte too many": content_of(layout=0) + b"\0",
    "other metadata": content_of().replace(b"notes", b"Notes"),
}


@pytest.mark.parametrize("name", REFUSED_HEADS)
def test_a_head_that_is_a_miss(head_of, name):
    assert head_of(REFUSED_HEADS[name]) is None


def test_an_entry_of_another_user_is_a_miss(head_of):
    owner = os.stat(head_of(content_of()).path).st_uid
    assert head_of(content_of(), owner) and head_of(content_of(), owner + 1) is None


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("fault", ["changed", "cut", "deleted"])
def test_an_array_that_is_damaged_after_the_lookup_is_a_miss(head_of, layout, fault, monkeypatch):
    found = head_of(content := content_of(layout=layout))
    monkeypatch.setattr(np, "empty", np.zeros)  # What is cut off is 0, so its checksum would pass.
    head_of(content[:-1] + b"\1" * (fault == "changed"))
    if fault == "deleted":
        os.unlink(found.path)
    assert found.read() is None


def test_a_stamp_vouches_only_for_a_file_with_a_version(head_of):
    young, old = Encoded(b""), Encoded(b"")
    old.version = b"1"
    found = head_of(entry._stamp_of(young, bytes(16)) + content_of()[16:])
    assert not found.is_of(young) and not found.is_of(old)
    for origin in (old, young):
        found.renew_stamp(origin)
        assert entry.read_head(found.path, KEY, None).is_of(old)
    os.unlink(found.path)
    found.renew_stamp(old)
    assert not os.path.exists(found.path)


def test_a_new_entry_has_its_files_stamp():
    cache, origin = open_cache(True, None), Encoded(b"")
    origin.version = b"1"
    cache.save(origin, "key", np.zeros(1))
    assert cache.peek(origin.name, "key").is_of(origin)


def test_an_array_with_more_axes_than_the_header_has_is_not_stored():
    assert entry.can_hold(np.zeros((1,) * 4)) and not entry.can_hold(np.zeros((1,) * 5))


SIZE, BOX = (96, 64), (0, 0, 96, 64)
DATA = encode(photo(*SIZE))
PIXELS, NOTES = pillows_pixels(DATA), Notes(SIZE, "RGB", True, recipe=WHOLE)
ROWS = PIXELS.transpose(1, 2, 0)


@pytest.fixture
def policy():
    return CachePolicy(open_cache(True, None))


def hit(policy, array=ROWS, notes=NOTES, origin=None):
    """The file whose main entry holds these, with right checksums."""
    origin = origin or Encoded(DATA)
    policy.cache.save(origin, "key", array, notes.pack())
    main = policy.cache.peek(origin.name, "key")
    return CachedFile(origin, Decoding(formats.check, "key", True), policy, "key", notes, main)


def packed(data=DATA):
    header, body, _ = formats.check(data).pack()
    return body, NOTES._replace(packed=header)


ENTRIES = {
    "pixels": (lambda: (ROWS, NOTES), True),
    "too few pixels": (lambda: (ROWS[:, :-1], NOTES), False),
    "too many pixels": (lambda: (np.tile(ROWS, (2, 1, 1)), NOTES), False),
    "pixels that are not bytes": (lambda: (ROWS.astype(np.int8), NOTES), False),
    "a packed form": (packed, True),
    "a packed form without its header": (lambda: (packed()[0], NOTES), False),
    "a packed form with a bad header": (lambda: (packed()[0], NOTES._replace(packed=b"x")), False),
    "a packed form in rows": (lambda: (packed()[0][:, None], packed()[1]), False),
    "a packed form of another size": (lambda: packed(encode(photo(95, 64))), False),
    "a packed form of another mode": (lambda: packed(encode(photo(*SIZE).convert("L"))), False),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_an_entry_serves_only_if_it_holds_the_image_that_its_notes_describe(policy, name):
    make, serves = ENTRIES[name]
    file = hit(policy, *make())
    np.testing.assert_array_equal(file.decode(BOX, 1)[0], PIXELS, strict=True)
    assert (file.decoder is None) == serves


@pytest.mark.parametrize("name", ["pixels", "a packed form"])
def test_an_entry_that_is_gone_is_decoded_anew(policy, name):
    file = hit(policy, *ENTRIES[name][0]())
    os.unlink(file.find(WHOLE)[0].path)
    assert np.array_equal(file.decode(BOX, 1)[0], PIXELS) and file.decoder is not None


def test_a_further_entry_must_be_of_the_main_ones_file(policy, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(DATA)
    old = hit(policy, origin=EncodedFile(path))
    path.write_bytes(DATA + b"\0")
    origin, main = EncodedFile(path), old.find(WHOLE)[0]
    policy.cache.save(origin, "key 1/2", ROWS[::2, ::2], NOTES.pack())
    file = CachedFile(origin, Decoding(formats.check, "key"), policy, "key", notes_of(main), main)
    assert file.find("1/2") is None
    with pytest.raises(OSError, match="overwritten after its image was loaded"):
        file.decode((0, 0, 9, 9), 2)


@pytest.mark.parametrize(
    ("recipe", "is_draft", "coverage", "lacks_kernel", "is_read"),
    [
        (WHOLE, False, "unknown", False, False),
        (WHOLE, True, "unknown", False, True),
        ("1/2", False, "unknown", False, True),
        ("1/2", False, "full", False, False),
        (WHOLE, False, "full", True, True),
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_file_is_read_at_once_if_its_entries_may_not_serve(
    policy, tmp_path, monkeypatch, is_packed, recipe, is_draft, coverage, lacks_kernel, is_read
):
    (path := tmp_path / "a.jpg").write_bytes(DATA)
    array, notes = packed() if is_packed else (ROWS, NOTES)
    policy.is_draft, policy.cache_coverage = is_draft, coverage
    file = hit(policy, array, notes._replace(recipe=recipe), EncodedFile(path))
    if lacks_kernel:
        monkeypatch.setitem(registry, "packed jpeg", kernels.COMPILING)
    file.origin = EncodedFile(path)
    file.read_unless_served()
    assert (file.origin._data is not None) == (is_read and (is_packed or not lacks_kernel))


def test_a_file_that_holds_a_descriptor_is_read_at_once(policy, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(DATA)
    file = hit(policy, origin=EncodedFile(path))
    file.origin = EncodedFile(path)
    file.origin.preload(1)
    file.read_unless_served()
    assert not file.origin.is_open


def test_the_bytes_of_a_mode_that_plans_lack_are_one_channel(policy):
    rows = np.ones((64, 2 * 96), np.uint8)
    pixels, _ = hit(policy, rows, NOTES._replace(mode="I;16")).decode(BOX, 1)
    np.testing.assert_array_equal(pixels, rows[None], strict=True)


def miss(policy, can_reduce=True):
    decoding = Decoding(formats.check, "key", can_reduce)
    return CachedFile(Encoded(DATA), decoding, policy, "key", Notes(SIZE, "RGB", True, b"opened"))


def test_a_file_whose_reader_cannot_reduce_is_no_draft(policy):
    policy.is_draft = True
    assert miss(policy).is_draft and not miss(policy, can_reduce=False).is_draft


@pytest.mark.parametrize(
    ("is_draft", "scales", "main", "further"),
    [(False, (1, 2), WHOLE, "1/2"), (False, (2, 1), WHOLE, None), (True, (2, 1), "1/2", WHOLE)],
)
def test_which_scale_gets_the_main_entry(policy, is_draft, scales, main, further):
    policy.is_draft = is_draft
    policy.prefers_packed = lambda *_: True
    file = miss(policy)
    for scale in scales:
        file.keep(scale)
        assert file.decode((0, 0, 9, 9), scale)[0].shape == (3, 64 // scale, 96 // scale)
    stored = notes_of(policy.cache.find(file.origin, "key"))
    assert stored == file.notes and (stored.recipe, stored.opened) == (main, b"opened")
    if further:
        stored = notes_of(policy.cache.find(file.origin, f"key {further}"))
        assert (stored.recipe, stored.opened) == (further, b"")


@pytest.mark.parametrize("prefers_packed", [False, True])
@pytest.mark.parametrize(("is_kept", "has_room"), [(False, True), (True, False)])
def test_only_the_box_is_decoded_of_what_is_not_stored(policy, prefers_packed, is_kept, has_room):
    policy.prefers_packed, policy.cache.has_room = lambda *_: prefers_packed, lambda *_: has_room
    file = miss(policy)
    if is_kept:
        file.keep(1)
    assert file.decode((0, 0, 9, 9), 1)[1] == (0, 0, 9, 9)
    assert policy.cache.find(file.origin, "key") is None


def test_a_miss_has_no_entry_to_compare_with(policy):
    file = miss(policy)
    policy.cache.save(file.origin, "key 1/2", ROWS[::2, ::2], NOTES.pack())
    assert file.find("1/2") is None and file.data == DATA
