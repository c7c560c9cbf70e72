"""Sources and checks that many tests share."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

ROOT = Path(__file__).parent.parent
LARGE = (3, 64, 64)  # a batch of four uint8 images of this shape is too large to be packed


class Numbered(Dataset):
    """Sample i is an image full of i (modulo 251), and the label i."""

    def __init__(self, length=24, shape=LARGE, fail_at=()):
        self.length, self.shape, self.fail_at = length, shape, fail_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.fail_at:
            raise ValueError(f"sample {index} is broken")
        return torch.full(self.shape, index % 251, dtype=torch.uint8), index


def numbered_loader(length=24, batch_size=4, **options):
    return DataLoader(Numbered(length), batch_size=batch_size, **options)


def made_by(make, count):
    """`make(0)`, `make(1)` and so on. Unlike a generator, it is read ahead on the loop's thread."""
    return DataLoader(range(count), batch_size=None, collate_fn=make)


def filled(number, shape=(4, *LARGE), dtype=torch.uint8):
    return torch.full(shape, number, dtype=dtype)


def labels_of(batches):
    """The labels of `Numbered` batches, after a check that each image is its label's."""
    found = []
    for images, labels in batches:
        images, labels = images.cpu(), labels.cpu()
        assert (images.flatten(1) == (labels % 251)[:, None]).all()
        found.append(labels.tolist())
    return found


def assert_same(got, expected, device=None):
    """The same types and values at every level, and with `device`, every tensor there."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert got.device == (device or expected.device)
        torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()), device)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_same(ours, theirs, device)
    else:
        assert got == expected


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def worker_pids():
    return {child.pid for child in multiprocessing.active_children()}


def resources():
    """What a loader could leave behind in this process."""
    descriptors = os.listdir("/proc/self/fd")
    return {
        "threads": threading.active_count(),
        "children": len(worker_pids()),
        "descriptors": len(descriptors),
        "arenas": Path("/proc/self/maps").read_text().count("memfd:prefetch"),
    }


def settles_at(baseline):
    return eventually(lambda: all(now <= baseline[name] for name, now in resources().items()))


def shared_bytes():
    """The memory that the shared buffers of this process really take."""
    sizes = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        try:
            if "memfd:prefetch" in os.readlink(descriptor):
                status = descriptor.stat()
                sizes[status.st_ino] = status.st_blocks * 512
        except FileNotFoundError:  # the listing's own
            continue
    return sum(sizes.values())


def start_python(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def run_python(code, *arguments):
    process = start_python(code, *arguments)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output
