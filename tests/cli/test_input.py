"""Bad input, and folders as people have them."""

import sys

import pytest
from PIL import Image

from prefetch.cli import datasets
from tests.cli import loaders
from tests.cli.loaders import option

BENCH = "bench --device cpu --rounds 1 --seconds 0.005 --model none"


def assert_refused(result, *words):
    assert (result.status, result.output) == (2, "")
    (line,) = result.errors.splitlines()
    assert line.startswith("prefetch: ") and "Traceback" not in line
    assert all(str(word) in line for word in words), line


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("", "command"),
        ("bench --batch-size 0", "--batch-size"),
        ("bench --seconds nan", "--seconds"),
        ("bench --source jpeg --data x", "--data"),
        ("bench --recipe mixup", "multi-crop"),
        ("tune --source decoded --recipe basic", "--recipe needs image files"),
        (f"bench {option(loaders.photos)} --recipe basic", "--recipe cannot change --loader"),
        ("bench --data no-such-folder", "no-such-folder"),
        ("tune --data no-such-folder", "no-such-folder"),
        ("bench --model resnet51", "resnet50"),
        ("bench --model fasterrcnn_resnet50_fpn", "not a torchvision classifier"),
        ("bench --model squeezenet1_1 --size 2 --source decoded --workers 0", "squeezenet1_1"),
        ("bench --device cuda:99", "cuda:99"),
        ("check --device abacus", "abacus"),
        ("bench --plot plot.txt", "--plot"),
        ("bench --plot no-such-folder/plot.png", "--plot"),
        ("check --loader train", "MODULE:FUNCTION"),
        ("check --loader no_such_module:make", "no_such_module"),
        ("bench --loader json:make", "json has no function make"),
        (f"bench {option(loaders.raising)}", "OSError: the disk is gone"),
        (f"check {option(loaders.broken_sample)}", "ValueError: sample 5 is broken"),
        (f"check {option(loaders.empty)}", "no batches"),
        (f"tune {option(loaders.number)}", "not a loader"),
        (f"bench {option(loaders.wrapped)}", "Return what it wraps"),
        (f"bench {option(loaders.text)} --batch-size 2", "--batch-size"),
        (f"bench {option(loaders.text)} --workers 2", "--workers"),
        (f"bench {option(loaders.text)} --model resnet18", "needs images"),
    ],
)
def test_bad_input_gets_one_line(prefetch, command, named):
    assert_refused(prefetch(command), named)


def test_a_plot_without_matplotlib(prefetch, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_refused(prefetch("bench --plot plot.png"), "matplotlib")


def test_a_folder_without_images(prefetch, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert_refused(prefetch("bench --data", tmp_path), tmp_path, "no images")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(prefetch, tmp_path, workers):
    for index in range(20):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{index}.jpg")
    broken = tmp_path / "7.jpg"
    broken.write_bytes(broken.read_bytes()[:-20])
    result = prefetch(f"{BENCH} --size 8 --batch-size 4 --workers {workers} --data", tmp_path)
    assert_refused(result, broken)


@pytest.mark.filterwarnings("error")
def test_a_folder_as_people_have_them(prefetch, tmp_path):
    root = tmp_path / "photos"
    grey = Image.new("RGB", (20, 10), (128, 128, 128))
    modes = {"A.JPG": "RGB", "b.jpeg": "L", "c.jpg": "CMYK", "d.PNG": "RGBA", "cats/e.png": "LA"}
    for name, mode in modes.items():
        (root / name).parent.mkdir(exist_ok=True)
        grey.convert(mode).save(root / name)
    grey.quantize().save(root / "cats/f.png", transparency=b"\x80")
    (root / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "._A.JPG", "labels.csv", ".ipynb_checkpoints/g.jpg"):
        (root / stray).write_text("not an image")
    (root / "cats/loop").symlink_to(root)

    samples = list(datasets.Folder(root, 8))
    assert [label for _, label in samples] == [0, 0, 0, 1, 1, 0]
    for image, _ in samples:
        assert image.shape == (3, 8, 8) and (image.int() - 128).abs().max() <= 1
    result = prefetch(f"{BENCH} --size 8 --workers 0 --data", root)
    assert result.status == 0 and "folder data" in result.output


@pytest.mark.usefixtures("little_data")
def test_generated_images_are_kept_and_completed():
    first, second, *_ = files = sorted(datasets.generated_jpegs().glob("*/*"))
    content, written = first.read_bytes(), second.stat().st_mtime_ns
    first.write_bytes(b"")
    assert sorted(datasets.generated_jpegs().glob("*/*")) == files
    assert (first.read_bytes(), second.stat().st_mtime_ns) == (content, written)


def test_a_cache_that_cannot_be_written(prefetch, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache").touch()
    assert_refused(prefetch(BENCH), "XDG_CACHE_HOME")
