"""The decorators that kernels are written with.

    @inline
    def clip(value: int) -> int:
        return min(max(value, 0), 255)

    @loop("void(uint8[:, :, :], uint8[:, :, ::1], float32)")
    def _scale(pixels: Pixels, result: Pixels, factor: float) -> None: ...

    @kernel(Brightness, probes=[Brightness(0.3), Brightness(1.7)])
    def brightness(pixels: Pixels, operation: Brightness) -> Pixels | None:
        result = np.empty(pixels.shape, np.uint8)
        _scale(pixels, result, operation.factor)
        return result

A kernel's module is listed in `MODULES`, and is imported twice. In the compiler's process these
decorators are Numba's. In the user's process a `loop` calls the stored machine code, and the others
do nothing. Hence these rules:

- Do not import Numba at the top of a module. Cast with NumPy's types, as in `np.int32(x)`.
- Import only `plan` and this package's modules at the top, or the compiler must import torch.
- Compiled code cannot allocate, and so counts no references: a view of a row is free. Pass in the
  result and any `scratch`, and write a loop in place of `a[:] = b`.
- Only a listed module may have a `loop`. Modules can share a `helper`.
- To use another module's kernel from Python, ask `kernels.find` for it.

`vectors.py` has explicit SIMD. With NUMBA_BOUNDSCHECK=1, an access out of bounds raises.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from prefetch.vision.plan import Pixels

Kind = type | str
Function = TypeVar("Function", bound=Callable[..., Any])

IN_COMPILER = "prefetch_compiler" in sys.modules
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_MAX_KEPT_SCRATCH = 64 << 20


class Kernel(NamedTuple):
    function: Callable[..., Any]
    probe: Callable[[], bool]


class Loop:
    """A compiled function. `call` is set when its module's machine code is loaded."""

    __slots__ = ("call", "name")
    call: Callable[..., Any]

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)


KERNELS: dict[Kind, Kernel] = {}
# For each module, its loops and their signatures. In the compiler, a loop is Numba's dispatcher.
LOOPS: dict[str, list[tuple[Any, str]]] = {}


def loop(signature: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that Python, or another loop, can call. It releases the GIL.

    `signature` is one Numba signature. Arguments are numbers and arrays, either of any layout
    (`uint8[:, :]`) or contiguous (`uint8[:, ::1]`). Arrays may be read-only, and `bytes` passes for
    `uint8[::1]`. The result is `void` or an integer. `options` go to `numba.njit`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = _jit(function, **options) if IN_COMPILER else Loop(function.__name__)
        LOOPS.setdefault(function.__module__, []).append((compiled, signature))
        return compiled

    return decorate


def helper(function: Function) -> Function:
    """A function that only compiled code calls. Its types are inferred."""
    return _jit(function) if IN_COMPILER else function


def inline(function: Function) -> Function:
    """A `helper` that is always inlined, so that constant arguments specialize it."""
    return _jit(function, forceinline=True) if IN_COMPILER else function


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's `intrinsic`. Import `numba.types` and `llvmlite.ir` inside the function."""
    if not IN_COMPILER:
        return function
    from numba import extending

    return extending.intrinsic(prefer_literal=True)(function)


def _jit(function: Callable[..., Any], **options: Any) -> Any:
    import numba

    return numba.njit(**_OPTIONS, **options)(function)


def kernel(
    kind: Kind,
    probes: Iterable[Any] = (),
    *,
    probe: Callable[[], bool] | None = None,
    channels: tuple[int, ...] = (3, 1),
    tolerance: int = 0,
) -> Callable[[Function], Function]:
    """Declare the kernel for a class of operation, or for a name, and how it proves itself.

    Args:
        probes: Operations to apply to `probe_pixels`, for each of `channels`. The kernel is used
            only if its results are within `tolerance` levels of the reference's.
        probe: In place of `probes`, a function that tries the kernel and says whether it is right.
    """

    def decorate(function: Function) -> Function:
        def compare() -> bool:
            cases = [(probe_pixels(count), each) for each in probes for count in channels]
            return bool(cases) and all(matches(function, *case, tolerance) for case in cases)

        KERNELS[kind] = Kernel(function, probe or compare)
        return function

    return decorate


def matches(
    function: Callable[..., Any], pixels: Pixels, operation: Any, tolerance: int = 0
) -> bool:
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


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.slots: dict[int, Any] = {}


_thread = _Scratch()


def scratch(shape: tuple[int, ...], dtype: Any = np.uint8, slot: int = 0) -> Any:
    """An uninitialized array, aligned to 64 bytes, in memory that this thread reuses.

    A fresh array would cost a page fault for every 4 KB. The array is valid until the thread next
    asks for the same `slot`, which any other kernel may do.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _thread.slots.get(slot)
    if memory is None or len(memory) < size:
        memory = np.empty(size + size // 2 + 64, np.uint8)
        memory = memory[-memory.ctypes.data % 64 :]
        if size <= _MAX_KEPT_SCRATCH:
            _thread.slots[slot] = memory
    return np.ndarray(shape, dtype, memory)
