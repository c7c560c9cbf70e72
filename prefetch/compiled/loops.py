"""The decorators that kernels are written with.

    @inline
    def clip(value: int) -> int:
        return min(max(value, 0), 255)

    @loop("void(uint8[:, :, :], uint8[:, :, ::1], float32)")
    def _scale(pixels: Pixels, result: Pixels, factor: float) -> None: ...

    @kernel("scale", probe=_scales_as_numpy_does)
    def scale(pixels: Pixels, factor: float) -> Pixels:
        result = np.empty(pixels.shape, np.uint8)
        _scale(pixels, result, factor)
        return result

A kernel's module is listed in `registry.modules`, and is imported twice. In the compiler's process
these decorators are Numba's. In the user's process a `loop` calls the stored machine code, and the
others do nothing. Hence these rules:

- Do not import Numba at the top of a module. Cast with NumPy's types, as in `np.int32(x)`.
- Import what compiled code needs of ours at the top, by its full name. The code is compiled again
  when one of those files, or one that they import, changes. None of them may import torch.
- The compiler runs no `__init__.py`. What one defines serves only annotations and Python code.
- Compiled code cannot allocate, and so counts no references: a view of a row is free. Pass in the
  result and any `scratch`, and write a loop in place of `a[:] = b`.
- A `loop` is in the module of the kernel that calls it. Modules share `helper`s and constants.
- To use another module's kernel from Python, ask the registry for it.

`vectors.py` has explicit SIMD. With NUMBA_BOUNDSCHECK=1, an access out of bounds raises.
"""

import functools
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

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
    is_urgent: bool


class Loop(functools.partial[Any]):
    """A compiled function. It is a `partial`, as calling one runs no Python code."""

    def bind(self, machine_code: Callable[..., Any]) -> None:
        self.__setstate__((machine_code, (), None, None))  # type: ignore[attr-defined]


def _not_loaded(*arguments: object) -> NoReturn:
    raise RuntimeError("a loop's code is not loaded: ask the registry for a kernel of its module")


# The decorators fill these two as modules are imported.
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
        compiled = _jit(function, **options) if IN_COMPILER else Loop(_not_loaded)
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
    kind: Kind, *, probe: Callable[[], bool], is_urgent: bool = False
) -> Callable[[Function], Function]:
    """Declare the Python function that `registry[kind]` gives, once its module's code is loaded.

    Args:
        probe: Tries the kernel, and says whether it is right. If not, the kernel is not used.
        is_urgent: Most samples need it, so its compiler gets more of the CPU than the others.
    """

    def decorate(function: Function) -> Function:
        KERNELS[kind] = Kernel(function, probe, is_urgent)
        return function

    return decorate


class _Scratch(threading.local):
    """`slots[n]` is all of a slot's bytes. A loop that checks their number can take them as is."""

    def __init__(self) -> None:
        self.slots: dict[int, np.ndarray] = defaultdict(functools.partial(np.empty, 0, np.uint8))


thread_scratch = _Scratch()


def scratch(shape: tuple[int, ...], dtype: type = np.uint8, slot: int = 0) -> np.ndarray:
    """An uninitialized array, aligned to 64 bytes, in memory that this thread reuses.

    A fresh array would cost a page fault for every 4 KB. The array is valid until the thread next
    asks for the same `slot`, which any other kernel may do.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = thread_scratch.slots[slot]
    if len(memory) < size:
        memory = np.empty(size + size // 2 + 64, np.uint8)
        memory = memory[-memory.ctypes.data % 64 :]
        if size <= _MAX_KEPT_SCRATCH:
            thread_scratch.slots[slot] = memory
    return np.ndarray(shape, dtype, memory)
