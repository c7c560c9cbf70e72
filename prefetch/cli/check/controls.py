"""Controls for the race checks: the same delays in a loop that lacks one guard.

A race check proves something only where its control gives wrong batches. Under
CUDA_LAUNCH_BLOCKING=1, for one, no stream can be late.
"""

from collections.abc import Callable

import torch

from prefetch.cli.check import streams
from prefetch.cli.check.outcome import Inconclusive
from prefetch.device import device_module

FIRST = 1  # the value of the first batch; each is one more than the last


def controlled(
    check: Callable[[torch.device], str],
    control: Callable[[torch.device], int],
    device: torch.device,
) -> str:
    found = check(device)
    if not (wrong := control(device)):
        raise Inconclusive(f"{found}, but so were those of an unguarded control")
    return f"{found}; {wrong} of {streams.BATCHES} were wrong in an unguarded control"


def without_the_wait(device: torch.device) -> int:
    """How many batches are wrong if the step does not wait for a delayed side stream."""
    module, seen = device_module(device), []
    side, batches = module.Stream(), torch.zeros(streams.BATCHES, *streams.SHAPE, device=device)
    side.wait_stream(module.current_stream())
    for number, batch in enumerate(batches):
        with module.stream(side):
            streams.delay(device)
            batch.fill_(FIRST + number)
        seen.append(streams.extremes(batch))
    module.synchronize()
    return len(streams.wrong_batches(seen, FIRST))


def without_record_stream(device: torch.device) -> int:
    """How many batches are wrong if the allocator does not know that a delayed step reads them."""
    module, seen = device_module(device), []
    side = module.Stream()
    for number in range(streams.BATCHES):
        with module.stream(side):
            batch = torch.full(streams.SHAPE, float(FIRST + number), device=device)
        module.current_stream().wait_stream(side)
        streams.delay(device)
        seen.append(streams.extremes(batch))
    module.synchronize()
    return len(streams.wrong_batches(seen, FIRST))
