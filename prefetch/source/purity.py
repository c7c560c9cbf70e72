"""Tells code that only computes from code that may write to its data, or read outside it."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from prefetch.installed import is_programs, nested_code

# The libraries that keep no settings, and that read files or the like only under the names below.
_COMPUTING = {
    *("builtins", "abc", "collections", "contextlib", "copy", "dataclasses", "enum", "functools"),
    *("itertools", "math", "numbers", "operator", "random", "re", "reprlib", "string", "time"),
    *("types", "typing", "warnings", "numpy", "PIL", "prefetch", "torch", "torchvision"),
}
# A name is no evidence for a shortcut, but is enough against one.
_READING = {
    *("open", "input", "eval", "exec", "getattr", "globals", "vars", "import", "os", "sys"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap"),
    *("DataSource", "ctypeslib", "from_file", "serialization", "jit", "hub", "ops", "distributed"),
    *("datapipes", "DataLoader", "multiprocessing", "io", "datasets", "models", "ImageFont"),
}
_WRITING = {
    *("setattr", "append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop"),
    *("popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "shuffle", "fill"),
}
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUB")


def is_library(code: Any) -> bool:
    """Whether a class, module or function is a library's. Raises TypeError if it may be impure.

    The program's own classes and modules are judged by their members.
    """
    module = _module_of(code)
    if isinstance(code, type | ModuleType | FunctionType) and is_programs(code):
        file = str(getattr(sys.modules.get(module), "__file__", ""))
        is_pure = not isinstance(code, FunctionType) or _is_pure(code.__code__)
        if not is_pure or file.endswith((".so", ".pyd")):
            raise TypeError(f"{code.__name__} may be impure")
        return False
    package, *names = (name.strip("_") for name in (*module.split("."), code.__name__))
    if package not in _COMPUTING or not _READING.isdisjoint(names):
        raise TypeError(f"{module}.{code.__name__} may be impure")
    return True


def _module_of(code: Any) -> str:
    if isinstance(code, FunctionType):  # By its globals, as `functools.wraps` copies `__module__`.
        return str(code.__globals__.get("__name__"))
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__ or "builtins")


@lru_cache(maxsize=1024)
def _is_pure(function: CodeType) -> bool:
    may_write = function.co_name in ("__init__", "__post_init__")  # to an object that is new
    return not any(
        _reads(step) or (not may_write and _writes(step, function))
        for code in nested_code(function)
        for step in dis.get_instructions(code)
    )


def _reads(step: dis.Instruction) -> bool:
    is_named = step.opcode in dis.hasname and step.argval.strip("_") in _READING
    return is_named or step.opname == "IMPORT_NAME"


def _writes(step: dis.Instruction, function: CodeType) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    if step.opname == "STORE_DEREF":
        return step.argval in function.co_freevars
    name = step.argval if step.opcode in dis.hasname else ""
    is_in_place = name.endswith("_") and not name.endswith("__")  # as torch names such methods
    return step.opname.startswith(_STORES) or name in _WRITING or is_in_place
