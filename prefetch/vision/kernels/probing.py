"""Declares an operation's kernel, with a probe that compares it with the operation's reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefetch.compiled.loops import Function, kernel
from prefetch.vision.plan import Pixels

OperationKernel = Callable[[Pixels, Any], Pixels | None]


def operation_kernel(
    kind: type,
    probes: Sequence[Any],
    *,
    channels: tuple[int, ...] = (3, 1),
    tolerance: int = 0,
    is_urgent: bool = False,
) -> Callable[[Function], Function]:
    """Like `kernel`, for a class of operation.

    Args:
        probes: Operations to apply to `probe_pixels`, for each of `channels`. The kernel is used
            only if its results are within `tolerance` levels of the reference's.
    """

    def decorate(function: Function) -> Function:
        def compare() -> bool:
            cases = [(probe_pixels(count), each) for each in probes for count in channels]
            return bool(cases) and all(matches(function, *case, tolerance) for case in cases)

        return kernel(kind, probe=compare, is_urgent=is_urgent)(function)

    return decorate


def matches(function: OperationKernel, pixels: Pixels, operation: Any, tolerance: int = 0) -> bool:
    """Whether a kernel gives the reference's result. Declining the input counts as wrong."""
    from prefetch.vision.plan import reference

    expected = reference.to_pixels(reference.apply(operation, reference.to_image(pixels)))
    result = function(pixels, operation)
    if result is None or result.shape != expected.shape:
        return False
    return bool(np.abs(result.astype(np.int16) - expected).max() <= tolerance)


@functools.cache
def probe_pixels(channels: int, height: int = 37, width: int = 83) -> Pixels:
    """Read-only interleaved noise, which is the same in every process."""
    noise = np.random.default_rng(0).bytes(height * width * channels)
    return np.frombuffer(noise, np.uint8).reshape(height, width, channels).transpose(2, 0, 1)
