"""Endurance: many epochs with breaks, errors, killed workers and varying shapes, then as many
under `optimize`: with threads, slow storage, unreadable files, and a cache that is too small, and
whose images and entries change under it.

`python -m tests.soak` checks every batch, and fails unless resources stay flat.
"""

import argparse
import math
import os
import random
import signal
import time
from collections import Counter

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from prefetch import PrefetchLoader, get_device
from tests.soak_cache import soak_cache
from tests.support import resources, settles_at, shared_bytes, worker_pids

BATCH = 4
MEMORY_SLACK = 48 << 20  # what the C allocator's heap may swing by
NOISE = torch.randint(256, (1 << 17,), dtype=torch.uint8, generator=torch.Generator())


def is_broken(number):
    return number % 197 == 13


def sample(index):
    """Each batch has its own size, on both sides of the limit for packing."""
    side = 8 + index // BATCH * 37 % 90
    image = NOISE[index % 50_000 :][: 3 * side * side].view(side, side, 3).permute(2, 0, 1)
    return {"image": image, "id": index, "name": f"{index}.jpg"}


class Samples(Dataset):
    def __getitem__(self, index):
        if is_broken(index // BATCH):
            raise ValueError(f"batch {index // BATCH} is broken")
        return sample(index)


def as_lists(samples):
    return default_collate(samples) | {"image": [sample["image"] for sample in samples]}


def indices(number):
    return list(range(number * BATCH, (number + 1) * BATCH))


def make_loaders(plan, device):
    """One for each way that a batch can take. `plan` is the batch sampler of all."""
    variants = [
        ({"num_workers": 2, "persistent_workers": True}, {}),
        ({"num_workers": 2}, {"depth": 4}),
        ({"num_workers": 2, "collate_fn": as_lists}, {"depth": 1}),
        ({"num_workers": 1, "persistent_workers": True}, {"shared_buffers": False}),
        ({}, {}),
        ({}, {"background": True}),
    ]
    return [
        PrefetchLoader(
            DataLoader(Samples(), batch_sampler=plan, **source), device, max_value=2, **options
        )
        for source, options in variants
    ]


def check(batch, number):
    expected = [sample(index) for index in indices(number)]
    assert batch["id"].tolist() == indices(number)
    assert list(batch["name"]) == [sample["name"] for sample in expected]
    for image, sample_ in zip(batch["image"], expected, strict=True):
        assert torch.equal(image.cpu(), sample_["image"] / 2), f"batch {number} is wrong"


def run_epoch(loader, numbers, ending, rng, counts):
    others = worker_pids()
    stop_at = None if ending == "whole" else rng.randrange(len(numbers) // 2)
    batches, kept = iter(loader), []
    for turn, number in enumerate(numbers):
        try:
            batch = next(batches)
        except ValueError as error:
            assert is_broken(number) and f"batch {number} is broken" in str(error)
            counts["source errors"] += 1
        else:
            assert not is_broken(number)
            check(batch, number)
            counts["batches"] += 1
            if rng.random() < 0.02:
                kept.append((batch, number))
        if turn == stop_at and ending == "break":
            counts["breaks"] += 1
            break
        if turn == stop_at and ending == "kill":
            os.kill(rng.choice(sorted(worker_pids() - others)), signal.SIGKILL)
    else:
        assert ending != "kill", "a worker's death went unnoticed"
        assert next(batches, None) is None
    for batch, number in kept:
        check(batch, number)


def memory():
    return psutil.Process().memory_info().rss + shared_bytes()


def soak(batches, epochs, device, seed=0, report=print):
    """Run until both counts are reached. Returns what happened, by name."""
    rng, plan, counts = random.Random(seed), [], Counter()
    loaders = make_loaders(plan, device)
    length = max(batches // epochs * 4 // 3, 40)
    list(DataLoader(torch.zeros(1), num_workers=1))  # torch's own lasting set-up
    at_rest, levels, mappings = resources(), [], []
    plan[:] = map(indices, range(8))
    for loader in loaders:
        run_epoch(loader, range(8), "whole", rng, counts)
    time.sleep(1)  # for the queues' threads to end
    # With every persistent worker. A buffer is mapped at its first use, so those are checked apart.
    running = resources() | {"arenas": math.inf}
    # After a break, torch keeps up to three batches that came out of turn. Each takes a pipe if
    # another loader forks meanwhile. The check after `close` allows none.
    running["descriptors"] += 3 * 2
    while counts["batches"] < batches or counts["epochs"] < epochs:
        # Between two looks, every loader serves several epochs.
        for loader in rng.sample(loaders * 3, len(loaders) * 3):
            numbers = rng.sample(range(10 * length), length)
            plan[:] = map(indices, numbers)
            ending = rng.choice(["whole"] * 4 + ["break"] * 2 + ["kill"] * bool(loader.num_workers))
            if ending == "kill":
                loader.close()  # so that this epoch's workers are the new ones
            try:
                run_epoch(loader, numbers, ending, rng, counts)
            except RuntimeError as error:
                assert ending == "kill" and "DataLoader worker" in str(error), error
                counts["killed workers"] += 1
            if ending == "kill":
                loader.close()
            counts["epochs"] += 1
        assert settles_at(running), f"{resources()} are in use, up from {running}"
        levels.append(memory())
        mappings.append(resources()["arenas"])
        report(f"{counts['batches']:7} batches  {levels[-1] >> 20} MiB  {resources()}")
    for loader in loaders:
        loader.close()
    assert settles_at(at_rest), f"{resources()} are left, of {at_rest} at the start"
    early = max(levels[: len(levels) // 3 + 1])
    assert max(levels) <= early + MEMORY_SLACK, f"memory grew from {early} to {max(levels)} bytes"
    early = max(mappings[: len(mappings) // 3 + 1])
    assert max(mappings) <= 1.5 * early, f"mapped buffers grew: {mappings}"
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, device, start = parser.parse_args(), get_device(), time.monotonic()
    counts = soak(options.batches, options.epochs, device, options.seed)
    counts += soak_cache(options.epochs, device, options.seed, MEMORY_SLACK)
    summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    print(f"Passed on {device} in {time.monotonic() - start:.0f} s: {summary}")


if __name__ == "__main__":
    main()
