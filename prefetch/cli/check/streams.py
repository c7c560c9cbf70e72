"""Checks that need a device with streams: races under a delay, and the speed of a copy."""

from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch import PrefetchLoader, Timer
from prefetch.cli.errors import Inconclusive, Skipped, WrongResult
from prefetch.device import device_module, has_streams

BATCHES = 24
SHAPE = (4, 3, 128, 128)
COPY_BYTES = 64 << 20
DELAY_CYCLES = 20_000_000  # about 10 ms
DELAY_MATRIX = (2048, 2048)


def with_control(
    check: Callable[[torch.device], str],
    control: Callable[[torch.device], int],
    device: torch.device,
) -> str:
    """Run a race check, and then its control: the same delays in a loop that lacks one guard.

    The check proves something only if the control gives wrong batches. Under
    CUDA_LAUNCH_BLOCKING=1, for one, no stream can be late.
    """
    found = check(device)
    if not (wrong := control(device)):
        raise Inconclusive(f"{found}, but so were those of an unguarded control")
    return f"{found}; {wrong} of {BATCHES} were wrong in an unguarded control"


def late_side_stream(device: torch.device) -> str:
    """Fails if a batch is yielded before it is complete, or its host memory is reused early."""

    def late(batch: Tensor) -> Tensor:
        _delay(device)
        return batch + 100  # a value that no earlier batch has left in this memory

    for source in _sources(device):
        with PrefetchLoader(source, device, max_value=1, transform=late) as loader:
            _verify([_extremes(batch) for batch in loader], first=100)
    return f"{2 * BATCHES} batches were right behind a delayed side stream"


def late_consumer(device: torch.device) -> str:
    """Fails if a later batch overwrites one that a queued step has yet to read."""
    for source in _sources(device):
        seen = []
        with PrefetchLoader(source, device, max_value=1) as loader:
            for batch in loader:
                _delay(device)
                seen.append(_extremes(batch))
        _verify(seen, first=0)
    return f"{2 * BATCHES} batches were right when read by a delayed step"


def without_the_wait(device: torch.device) -> int:
    """How many batches are wrong if the step does not wait for a delayed side stream."""
    module, seen = device_module(device), []
    side, batches = module.Stream(), torch.zeros(BATCHES, *SHAPE, device=device)
    side.wait_stream(module.current_stream())
    for number, batch in enumerate(batches):
        with module.stream(side):
            _delay(device)
            batch.fill_(1 + number)
        seen.append(_extremes(batch))
    module.synchronize()
    return len(_wrong_batches(seen, first=1))


def without_record_stream(device: torch.device) -> int:
    """How many batches are wrong if the allocator does not know that a delayed step reads them."""
    module, seen = device_module(device), []
    side = module.Stream()
    for number in range(BATCHES):
        with module.stream(side):
            batch = torch.full(SHAPE, float(1 + number), device=device)
        module.current_stream().wait_stream(side)
        _delay(device)
        seen.append(_extremes(batch))
    module.synchronize()
    return len(_wrong_batches(seen, first=1))


def _sources(device: torch.device) -> list[Iterable[Tensor]]:
    """Two loaders: one goes through pinned staging buffers, the other through shared ones."""
    _require_streams(device)

    def refilled() -> Iterator[Tensor]:
        batch = torch.empty(SHAPE, dtype=torch.uint8)
        for number in range(BATCHES):
            yield batch.fill_(number)

    numbers = torch.arange(BATCHES, dtype=torch.uint8).repeat_interleave(SHAPE[0])
    samples: Any = numbers.view(-1, 1, 1, 1).repeat(1, *SHAPE[1:]).unbind()
    return [refilled(), DataLoader(samples, batch_size=SHAPE[0], num_workers=1)]


def _extremes(batch: Tensor) -> Tensor:
    return torch.stack([batch.min(), batch.max()])  # queued, as a wait would hide the race


def _wrong_batches(seen: list[Tensor], first: int) -> list[int]:
    """Each n for which batch n, whose extremes are in `seen`, is not full of `first + n`."""
    return [n for n, found in enumerate(seen) if found.tolist() != [first + n] * 2]


def _verify(seen: list[Tensor], first: int) -> None:
    if len(seen) != BATCHES:
        raise WrongResult(f"{len(seen)} batches arrived, not {BATCHES}")
    if wrong := _wrong_batches(seen, first):
        raise WrongResult(f"{len(wrong)} of {BATCHES} batches were wrong, first batch {wrong[0]}")


def _delay(device: torch.device) -> None:
    """Keep the current stream busy. Torch's call for this is private, and not on every device."""
    if sleep := getattr(device_module(device), "_sleep", None):
        sleep(DELAY_CYCLES)
    else:
        work = torch.zeros(DELAY_MATRIX, device=device)
        for _ in range(16):
            work = work @ work


def copy_bandwidth(gigabytes_per_second: dict[str, float], device: torch.device) -> str:
    _require_streams(device)
    target = torch.empty(COPY_BYTES, dtype=torch.uint8, device=device)
    for name, is_pinned in (("pinned", True), ("pageable", False)):
        source = torch.ones(COPY_BYTES, dtype=torch.uint8, pin_memory=is_pinned)
        target.zero_()
        seconds = []
        for _ in range(5):
            with Timer(device) as timer:
                target.copy_(source, non_blocking=True)
            seconds.append(timer.seconds)
        if int(target.min()) != 1:
            raise WrongResult(f"a copy from {name} memory did not arrive")
        gigabytes_per_second[name] = COPY_BYTES / median(seconds) / 1e9
    return ", ".join(f"{rate:.1f} GB/s from {name}" for name, rate in gigabytes_per_second.items())


def _require_streams(device: torch.device) -> None:
    if not has_streams(device):
        raise Skipped(f"needs a GPU with streams, and this is {device.type}")
