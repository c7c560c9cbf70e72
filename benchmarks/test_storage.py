"""`optimize` on simulated slow storage, and what reading ahead costs on a local disk.

One simulation is a preloaded library that delays each open of a photo. The other is a FUSE mount
that also delays `stat` and `read`; it needs libfuse 3's headers and the right to mount. Both need
Linux and a C compiler. See photos.py for the files.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

from benchmarks.photos import BATCH, TRAINING, VALIDATION, epoch, photo_folder, source, spread
from prefetch import optimize
from prefetch.file_versions import SETTLED_NS
from prefetch.vision import kernels
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.read.access import FileAccess
from prefetch.vision.read.ahead import ReadAhead

SAMPLES, DELAY_US = 512, 8000

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

SHIM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void delay(const char *path) {
    if (strncmp(path, ROOT, strlen(ROOT)) == 0) usleep(DELAY_US);
}
#define DELAYED(result, name, parameters, arguments) \
    result name parameters { \
        delay(path); \
        return ((result (*) parameters) dlsym(RTLD_NEXT, #name)) arguments; \
    }
DELAYED(int, open, (const char *path, int flags, int mode), (path, flags, mode))
DELAYED(int, open64, (const char *path, int flags, int mode), (path, flags, mode))
DELAYED(FILE *, fopen, (const char *path, const char *mode), (path, mode))
DELAYED(FILE *, fopen64, (const char *path, const char *mode), (path, mode))
"""

# The kernel keeps attributes for libfuse's default of 1 s, and a file's pages until its next open.
FILE_SYSTEM = r"""
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fuse.h>
#include <stdio.h>
#include <unistd.h>

#define REAL(path) char real[4096]; snprintf(real, sizeof real, "%s%s", ROOT, path)

static int slow_stat(const char *path, struct stat *status, struct fuse_file_info *file) {
    REAL(path);
    if (stat(real, status)) return -errno;
    if (S_ISREG(status->st_mode)) usleep(DELAY_US / 4);
    return 0;
}
static int slow_open(const char *path, struct fuse_file_info *file) {
    REAL(path);
    usleep(DELAY_US);
    int descriptor = open(real, O_RDONLY);
    file->fh = descriptor;
    return descriptor < 0 ? -errno : 0;
}
static int slow_read(const char *path, char *to, size_t n, off_t at, struct fuse_file_info *file) {
    usleep(DELAY_US / 4);
    return pread(file->fh, to, n, at);
}
static int release(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int argc, char **argv) {
    struct fuse_operations operations = {
        .getattr = slow_stat, .open = slow_open, .read = slow_read, .release = release};
    return fuse_main(argc, argv, &operations, NULL);
}
"""


def build(code, output, root, *options):
    command = ["cc", "-O2", f'-DROOT="{root}/"', f"-DDELAY_US={DELAY_US}", "-o", output]
    subprocess.run([*command, "-x", "c", "-", *options], input=code, text=True, check=True)
    return str(output)


@pytest.fixture
def photos():
    """The cache reads files that are new, whatever it holds."""
    folder = photo_folder()[0].resolve()
    newest = max(os.stat(path).st_ctime_ns for path, _ in ImageFolder(folder).samples)
    time.sleep(max(0, newest + SETTLED_NS - time.time_ns()) / 1e9)
    return folder


@pytest.fixture
def mount(photos, tmp_path):
    asked = ["pkg-config", "--cflags", "--libs", "fuse3"]
    found = shutil.which("pkg-config") and subprocess.run(asked, capture_output=True, text=True)
    if not found or found.returncode:
        pytest.skip("needs libfuse 3's headers")
    program = build(FILE_SYSTEM, tmp_path / "slow", photos, *found.stdout.split())
    (folder := tmp_path / "mount").mkdir()
    with subprocess.Popen([program, "-f", "-o", "ro,max_threads=64", folder]) as server:
        try:
            while not folder.is_mount():
                if server.poll() is not None:
                    pytest.skip("this machine refuses a FUSE mount")
                time.sleep(0.05)
            yield folder
        finally:
            server.terminate()  # which unmounts it


class Names(Dataset):
    def __init__(self, root, frame):
        self.root, self.frame = root, frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return TRAINING(Image.open(f"{self.root}/{row['name']}").convert("RGB")), row["label"]


def dataset_of(kind, photos, root):
    """The files of `photos`, read from under `root`."""
    folder = ImageFolder(photos, TRAINING)
    rows = [(os.path.relpath(path, photos), label) for path, label in folder.samples]
    if kind == "DataFrame":
        import pandas

        return spread(Names(root, pandas.DataFrame(rows, columns=["name", "label"])), SAMPLES)
    folder.samples = [(os.path.join(root, name), label) for name, label in rows]
    return spread(folder, SAMPLES)


def speed_ups(kind, photos, root):
    """Of `optimize` without and with a full cache. A seeded epoch of each must be the plain one."""

    def run(loader):
        torch.manual_seed(0)
        start = time.perf_counter()
        sums = [images.numpy().view("u4")[..., ::16].sum() for images, _ in loader]
        return time.perf_counter() - start, sums

    kernels.wait()
    dataset = dataset_of(kind, photos, root)
    unchanged, options = (
        source(dataset),
        {"x unchanged": False, "from the cache, x unchanged": True},
    )
    ours = {name: optimize(source(dataset), "cpu", cache=cache) for name, cache in options.items()}
    expected = run(unchanged)[1]
    assert all(run(loader)[1] == expected for loader in ours.values())
    with (
        mock.patch.object(FileAccess, "open_cached", lambda *_: None),  # Forked workers inherit it.
        mock.patch.object(CachePolicy, "expects_hit", lambda *_: False),
    ):
        opening = optimize(source(dataset), "cpu", cache=True)
        run(ours.setdefault("the same, if hits open their files", opening))
    ratios = {name: [] for name in ours}
    for _ in range(3):
        plain = run(unchanged)[0]
        for name, loader in ours.items():
            ratios[name].append(plain / run(loader)[0])
    for loader in ours.values():
        loader.close()
    return {name: statistics.median(each) for name, each in ratios.items()}


@pytest.mark.parametrize("kind", ["ImageFolder", "DataFrame"])
def test_slow_opens(race, benchmark, photos, tmp_path, kind):
    shim = build(SHIM, tmp_path / "shim.so", photos, "-shared", "-fPIC", "-ldl")
    options = {"env": os.environ | {"LD_PRELOAD": shim}, "cwd": Path(__file__).parent.parent}
    command = [sys.executable, "-m", "benchmarks.test_storage", kind, photos]
    output = benchmark.pedantic(subprocess.check_output, (command,), options, rounds=1)
    for (name, value), target in zip(json.loads(output).items(), (4, 10, None), strict=True):
        race.report(f"Simulated storage, 8 ms an open, {kind}: {name}", value, at_least=target)


def test_a_slow_mount(race, benchmark, photos, mount):
    figures = benchmark.pedantic(speed_ups, ("ImageFolder", photos, mount), rounds=1)
    for name, value in figures.items():
        race.report(f"Simulated storage, FUSE, 8 ms an open, 2 ms a stat or read: {name}", value)


@pytest.mark.parametrize("cache", [False, True])
def test_a_local_disk(race, photos, monkeypatch, cache):
    """On one thread, where a cost would show most."""

    def without():
        with monkeypatch.context() as patch:
            patch.setattr(ReadAhead, "begin_batch", lambda *_: None)
            epoch(ours)

    dataset = spread(ImageFolder(photos, VALIDATION), SAMPLES if cache else SAMPLES // 4)
    with optimize(DataLoader(dataset, BATCH), "cpu", cache=cache) as ours:
        seconds = race(lambda: epoch(ours), without=without, rounds=15)
    name = f"Local disk, validation, cache={cache}: x without reading ahead"
    race.report(name, seconds["without"] / seconds["ours"], at_least=0.98)


def test_a_local_hit_that_opens_no_file(race, photos, monkeypatch):
    def opening():
        with monkeypatch.context() as patch:
            patch.setattr(FileAccess, "open_cached", lambda *_: None)
            epoch(ours)

    dataset = spread(ImageFolder(photos, VALIDATION), SAMPLES)
    with optimize(DataLoader(dataset, BATCH), "cpu", cache=True, threads=1) as ours:
        seconds = race(lambda: epoch(ours), opening=opening, rounds=15)
    name = "Local disk, cached validation: x hits that open their files"
    race.report(name, seconds["opening"] / seconds["ours"], at_least=1.1)


if __name__ == "__main__":
    print(json.dumps(speed_ups(sys.argv[1], sys.argv[2], sys.argv[2])))
