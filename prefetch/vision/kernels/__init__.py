"""Faster code for plans' operations, with the reference's bits.

Kernels are written for Numba, but the training process never imports it. A process of its own
compiles a module when one of its kernels is first asked for, and leaves machine code in a cache
folder. Every other process loads that in milliseconds. `loops.py` explains how to write a kernel.
"""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

from prefetch.forking import fork_safe_lock
from prefetch.vision.context import unpatched
from prefetch.vision.kernels import compiling, loops
from prefetch.vision.kernels.compiling import COMPILING
from prefetch.vision.kernels.loops import Kind

MODULES = ("resize", "copy", "lookup", "colour", "blur", "affine")
_POLL_SECONDS = 0.05

_found: dict[Kind, Callable[..., Any] | str] = {}  # answers that will not change
_next_poll: dict[Kind, float] = {}
_lock = fork_safe_lock()  # A child must inherit neither half-loaded code nor a compiler's lock.


def find(kind: Kind) -> Callable[..., Any] | str:
    """The kernel for a class of operation, or for a name. If it cannot be used now, the reason.

    An operation's kernel is `kernel(pixels, operation)`. It returns new pixels, or None if it
    leaves this input to the reference.
    """
    if found := _found.get(kind):
        return found
    if time.monotonic() < _next_poll.get(kind, 0):
        return COMPILING
    return _settle(kind)


def wait(*kinds: Kind) -> dict[Kind, str]:
    """Compile and load these kernels, or all. Return the reason for each that cannot be used."""
    kinds = kinds or tuple(_declared())
    while COMPILING in (answers := [_settle(kind) for kind in kinds]):
        time.sleep(_POLL_SECONDS)
    return {kind: why for kind, why in zip(kinds, answers, strict=True) if isinstance(why, str)}


def prepare_fork() -> None:
    """Load the code that is compiled already, so that forked workers inherit it.

    The probes are left to the workers, since one that they do not need may import a library.
    """
    with _lock:
        for kernel in _declared().values():
            compiling.load(kernel.function.__module__, compile=False)


@functools.cache
def _declared() -> dict[Kind, loops.Kernel]:
    compiling.sources()
    for module in MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return loops.KERNELS


def _settle(kind: Kind) -> Callable[..., Any] | str:
    with _lock, unpatched():  # These files and images are not the dataset's.
        if found := _found.get(kind):
            return found
        if (kernel := _declared().get(kind)) is None:
            found = "there is no kernel for it"
        else:
            module = kernel.function.__module__
            found = compiling.load(module, compile=True) or _probe(kernel) or kernel.function
        if found != COMPILING:
            _found[kind] = found
        else:
            _next_poll[kind] = time.monotonic() + _POLL_SECONDS
        return found


def _probe(kernel: loops.Kernel) -> str | None:
    """The reason not to trust a kernel in this process, if there is one."""
    try:
        return None if kernel.probe() else "the kernel's result differs from the library's own"
    except Exception as error:
        return f"the kernel's probe raised {error!r}"
