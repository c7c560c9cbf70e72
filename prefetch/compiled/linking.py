"""Puts a module's machine code into this process, behind its loops."""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from prefetch.compiled.loops import LOOPS

NO_NUMBA = "Numba is not installed"


class Unsupported(Exception):
    """This process can run no compiled code."""


def check_support() -> None:
    if os.name != "posix":
        raise Unsupported("kernels need Linux or macOS")
    if importlib.util.find_spec("numba") is None:
        raise Unsupported(NO_NUMBA)
    from llvmlite import binding

    try:
        binding.check_jit_execution()  # LLVM links all the same, and the first call would crash.
    except OSError:
        raise Unsupported("this process is denied executable memory") from None


def link(module: str, code: bytes) -> None:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    for index, (loop, _) in enumerate(LOOPS.get(module, ())):
        loop.bind(_builtin(engine.get_function_address(f"loop_{index}")))
    engine.detach()  # The code is never freed, as a thread may still run it when Python exits.


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _builtin(address: int) -> Callable[..., Any]:
    """A Python function for the machine code at `address`."""
    fast_call = 0x80  # METH_FASTCALL
    definition = _MethodDefinition(b"loop", address, fast_call, None)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # As the function's `self`, the definition lives as long as the function does.
    return create(ctypes.addressof(definition), definition, None)
