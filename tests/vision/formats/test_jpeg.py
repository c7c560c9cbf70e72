"""The JPEG kernel and the packed form give Pillow's pixels, and survive any input."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

from prefetch.compiled.loops import Loop
from prefetch.vision import formats, kernels
from prefetch.vision.formats import jpeg
from prefetch.vision.formats.jpeg import PackedJpeg, colour
from prefetch.vision.kernels.probing import probe_pixels
from tests.compiled.support import fresh_kernels
from tests.vision.formats import fuzz_jpeg
from tests.vision.formats.support import (
    assert_same_within,
    guard_pages,
    pillows_pixels,
    random_box,
    run_trials,
)
from tests.vision.images.support import encode, odd_files, optimized, photo

pytest.importorskip("simplejpeg")
pytest.importorskip("numba")

SAMPLINGS = "gray", "4:4:4", "4:2:2", "4:2:0"


def encoded(image, sampling, **options):
    if sampling == "gray":
        return encode(image.convert("L"), **options)
    return encode(image, subsampling=sampling, **options)


def compare(data, boxes=None):
    """Compare each route with Pillow, by default on some boxes. Returns whether the kernel ran."""
    decoder, expected, random = formats.check(data), pillows_pixels(data), Random(len(data))
    boxes = boxes or [(0, 0, *decoder.size), *(random_box(random, decoder.size) for _ in range(3))]
    packing = decoder.pack(boxes[-1])
    for box in boxes:
        assert_same_within(box, decoder.decode(box, 1)[0], expected)
    if packing is None:
        return False
    assert decoder.can_pack
    assert_same_within(boxes[-1], packing.pixels, expected)
    packed = PackedJpeg.open(packing.header, len(packing.body))
    assert (packed.size, packed.mode) == (decoder.size, decoder.mode)
    for box in boxes:
        start, stop = packed.span(box)
        assert_same_within(box, packed.decode(packing.body[start:stop], box), expected)
    return True


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_sizes_from_one_pixel_up(sampling):
    image, sides = photo(70, 70, grain=40), [*range(1, 11), 15, 16, 17, 31, 32, 33, 63, 64, 65, 66]
    with guard_pages():
        for width in sides:
            for height in sides if os.getenv("PREFETCH_PHOTOS") else sides[width % 3 :: 3]:
                by_kernel = compare(encoded(image.crop((0, 0, width, height)), sampling))
                assert by_kernel == (width > 4 or sampling in ("gray", "4:4:4"))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_box_with_an_edge_at_any_row_or_column(sampling):
    rows = [(3, y, 130, min(y + 2, 99)) for y in range(99)]
    columns = [(x, 5, min(x + 2, 133), 90) for x in range(133)]
    random, boxes = Random(0), rows + columns
    random.shuffle(boxes)  # What the last box left in memory must not hide a missing sample.
    assert compare(encoded(photo(133, 99, grain=40), sampling), boxes)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("quality", [1, 50, 100])
def test_tables_and_restart_intervals(sampling, quality):
    extremes = Image.fromarray(np.random.default_rng(0).integers(0, 2, (50, 90, 3), np.uint8) * 255)
    for image in (photo(), extremes, Image.new("RGB", (40, 40)), Image.new("RGB", (9, 9), "blue")):
        for optimize, interval in ((False, 0), (True, 0), (False, 1), (True, 5)):
            options = {"quality": quality, "optimize": optimize, "restart_marker_blocks": interval}
            assert compare(encoded(image, sampling, **options))


def test_the_widest_and_the_tallest_image():
    assert compare(encode(photo(65500, 2))) and compare(encode(photo(5, 65500)))


def test_which_files_the_kernel_takes():
    files = odd_files()
    for name in ("restart-rows", "trailing-bytes", "profile", "exif-6", "mpo", "wide"):
        assert compare(files[name]), name
    for name in ("rgb-coded", "progressive", "tall"):
        assert not compare(files[name]), name


def test_coefficients_that_overflow_in_libjpeg_turbo_are_left_to_it():
    data = encode(photo(grain=60).convert("L"), quality=100)
    files = [data.replace(bytes([1] * 64), bytes([factor] * 64)) for factor in (2, 4, 16, 64, 255)]
    assert [compare(file) for file in files] == [True, False, False, False, False]


def test_irregular_data_goes_to_the_library_only_if_the_box_reaches_it():
    data = encode(photo(), restart_marker_rows=1).replace(b"\xff\xd2", b"\xff\xd5")
    for box, route in (((0, 0, 97, 40), jpeg.BY_KERNEL), ((0, 60, 9, 70), jpeg.BY_LIBRARY)):
        with optimized() as report:
            pixels, _ = formats.check(data).decode(box, 1)
        assert_same_within(box, pixels, pillows_pixels(data))
        assert list(report.paths) == [("decode", True, route)]
    assert formats.check(data).pack() is None


@pytest.mark.parametrize("numbers", [b"\0\1", b"\1\0", b"\1\2", b"\2\1"])
def test_a_misnumbered_colour_profile_is_left_to_pillow(numbers):
    """simplejpeg raises for it, so it could not stand in for the kernel."""
    data = encode(photo(), icc_profile=bytes(9)).replace(b"PROFILE\0\1\1", b"PROFILE\0" + numbers)
    with pytest.raises(formats.Unsupported):
        formats.check(data)


def test_padding_may_come_before_a_marker_but_not_before_stuffing():
    """Near the end of Pillow's first read of 64 KB, simplejpeg decodes the latter otherwise."""
    data = encode(photo(500, 400, grain=30), quality=95)
    assert not compare(data[:-2] + b"\xff" + data[-2:])
    position = data.index(b"\xff\x00", 64_000)
    with pytest.raises(formats.Unsupported):
        formats.check(data[:position] + b"\xff" + data[position:])


def test_without_the_kernel_the_library_decodes_and_packed_forms_miss(monkeypatch):
    data = encode(photo())
    header, body, _ = formats.check(data).pack()
    monkeypatch.setattr(kernels, "find", lambda kind: kernels.COMPILING)
    assert not compare(data) and not formats.check(data).can_pack
    assert PackedJpeg.open(header, len(body)) is None


@pytest.mark.parametrize("kind", ["jpeg", "packed jpeg"])
def test_the_probe_turns_off_a_wrong_kernel(kind, monkeypatch):
    def call_and_spoil(self, *arguments):
        outcome = self.func(*arguments)
        for argument in arguments:
            if np.size(argument) == probe_pixels(3).size + colour.OVERSHOOT:
                argument[100] ^= 1
        return outcome

    monkeypatch.setattr(Loop, "__call__", call_and_spoil)
    with fresh_kernels():
        assert "differs" in kernels.wait(kind)[kind]


def test_checking_and_decoding_take_few_python_calls():
    data, calls = encode(photo()), []
    formats.check(data).decode((0, 0, 9, 9), 1)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        formats.check(data).decode((0, 0, 9, 9), 1)
    finally:
        sys.setprofile(None)
    assert len(calls) <= 10, calls


def test_a_box_needs_only_its_bands():
    header, body, _ = formats.check(encode(photo(64, 320), subsampling="4:2:0")).pack()
    packed = PackedJpeg.open(header, len(body))
    offsets = packed.offsets
    assert len(offsets) == 11 and packed.span((0, 0, 64, 320)) == (0, len(body))
    assert packed.span((0, 65, 9, 95)) == (offsets[2], offsets[3])
    assert packed.span((0, 64, 9, 96)) == (offsets[1], offsets[4])  # for the chroma beside it
    assert packed.decode(body[offsets[2] : offsets[3] - 1], (0, 65, 9, 95)) is None
    assert packed.decode(body[offsets[2] : offsets[4]], (0, 65, 9, 95)) is None


def test_headers_that_are_a_miss(monkeypatch):
    header, body, _ = formats.check(encode(photo())).pack()
    assert PackedJpeg.open(header, len(body))
    assert PackedJpeg.open(header, len(body) - 1) is None
    wider = header[:1] + (60000).to_bytes(2, "little") + header[3:]  # than its body could hold
    for other in (b"", header[:-1], header + bytes(4), b"\2" + header[1:], wider):
        assert PackedJpeg.open(other, len(body)) is None
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 97 * 75 // 2)
    assert PackedJpeg.open(header, len(body)) is None


def test_the_packed_form_of_version_1_is_unchanged():
    """Caches hold it. A change to these bytes needs a new version, and a reader of the old."""
    y, x = np.mgrid[:40, :70]
    image = Image.fromarray(np.dstack([x * y, x * 3, (x ^ y) * 9]).astype(np.uint8))
    digest = hashlib.sha256()
    for sampling in SAMPLINGS:
        header, body, _ = formats.check(encoded(image, sampling, quality=95)).pack()
        digest.update(header + body.tobytes())
    assert digest.hexdigest()[:16] == "176769636665daf1"


@pytest.mark.parametrize(("name", "count"), [("jpeg", 2500), ("packed-jpeg", 2500)])
def test_mutated_input(name, count):
    outcomes = run_trials(fuzz_jpeg.TRIALS[name], range(count))
    assert outcomes["decoded by the kernel"] > count / 10
    assert sum(n for words, n in outcomes.items() if "refused by the kernel" in words) > count / 20


@pytest.mark.skipif(os.getenv("NUMBA_BOUNDSCHECK") == "1", reason="the loop raises first")
def test_a_guard_page_stops_a_loop_that_overruns():
    script = """
import resource, sys
from prefetch.vision import formats, kernels
from prefetch.vision.formats.jpeg import colour
from tests.vision.formats.support import guard_pages
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernels.wait("jpeg")
colour.OVERSHOOT = 0
with guard_pages():
    formats.check(sys.stdin.buffer.read()).decode((0, 0, 97, 75), 1)
"""
    root = Path(__file__).parents[3]
    run = subprocess.run([sys.executable, "-c", script], input=encode(photo()), cwd=root)
    assert -run.returncode in (signal.SIGSEGV, signal.SIGBUS)


def files_under(variable):
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"set {variable} to a folder of JPEG files")
    paths = [path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")]
    assert paths, f"no JPEG files under {folder}"
    return sorted(paths)


@pytest.mark.parametrize("variable", ["PREFETCH_PHOTOS", "PREFETCH_JPEG_SUITE"])
def test_a_folder_of_files(variable):
    """A suite is a folder of files that cover the standard, such as the jpegsuite project's."""
    routes = []
    for path in files_under(variable):
        try:
            routes.append(compare(path.read_bytes()))
        except formats.Unsupported:
            routes.append(None)
        except Exception as error:
            error.add_note(str(path))
            raise
    print(
        f"kernel {routes.count(True)}, library {routes.count(False)}, Pillow {routes.count(None)}"
    )
    assert any(routes)
