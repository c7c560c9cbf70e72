"""Tells code that only computes from code that may write to its data, or reach outside it."""

import builtins
import dis
import inspect
import logging
import re
import sys
import types
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.installed import is_programs, module_of, nested_code

# The modules whose functions and classes only compute, but for those in `_OUTSIDE`. A test looks
# through them for any that takes a file. A name that ends in a dot includes the modules within.
_COMPUTING = (
    *("builtins", "abc", "collections.", "copy", "dataclasses", "enum", "functools"),
    *("itertools", "math", "numbers", "operator", "random", "re", "reprlib", "string", "time"),
    *("types", "typing", "numpy", "numpy.dtypes", "numpy.fft.", "numpy.linalg.", "numpy.random."),
    *("numpy.core.numeric", "numpy._core.numeric", "torch", "torch._C._linalg", "torch._C._nn"),
    *("torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.modules."),
    *("torch.nn.parameter", "torch.nn.utils.rnn", "torch.utils.data.dataset"),
    *("torch.utils.data._utils.collate", "torchvision.transforms.", "torchvision.tv_tensors."),
    *("PIL.Image", "PIL.ImageChops", "PIL.ImageEnhance", "PIL.ImageFilter", "PIL.ImageOps"),
    "prefetch.",
)
_WHOLE_PACKAGES = tuple(name for name in _COMPUTING if name.endswith("."))
_PACKAGES = {name.partition(".")[0] for name in _COMPUTING}
_OUTSIDE = {
    *("open", "input", "eval", "exec", "getattr", "attrgetter", "globals", "vars", "import"),
    *("fromfile", "from_file", "memmap", "DataSource", "tofile", "dump"),
    *("save", "savetxt", "savez", "savez_compressed"),
}
# An extension's class that names no module, such as Pillow's for pixels, also says "builtins".
_BUILT_IN = {kind for kind in (vars(builtins) | vars(types)).values() if isinstance(kind, type)}
_WRITING = {
    *("setattr", "append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop"),
    *("popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "shuffle", "fill"),
    *("setitem", "delitem", "delattr", "iadd", "iconcat", "imul", "ior", "rotate", "move_to_end"),
    *("spawn", "copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal", "at"),
    *("partition", "itemset", "setfield", "byteswap"),
}
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUB")
_CONSTRUCTORS = ("__init__", "__post_init__")  # which write to an object that is new
_CONSTANTS = (str, bytes, int, float, type(None), np.number, np.bool_, logging.Logger)


def is_constant(value: Any) -> bool:
    """Whether it cannot change in itself, as a number or a pair of path and label cannot."""
    parts = value if type(value) is tuple else (value,)
    return all(issubclass(type(part), _CONSTANTS) for part in parts)


def is_library(code: Any) -> bool:
    """Whether a class, module or function is a library's. Raises TypeError if it may be impure.

    The program's own classes and modules are judged by their members.
    """
    module = module_of(code)
    if isinstance(code, type | ModuleType | FunctionType) and is_programs(code):
        file = str(getattr(sys.modules.get(module), "__file__", ""))
        is_pure = not isinstance(code, FunctionType) or _is_pure(code.__code__)
        if not is_pure or file.endswith((".so", ".pyd")):
            raise TypeError(f"{code.__name__} may be impure")
        return False
    if not is_pure_library(code) or code.__name__.strip("_") in _WRITING or _has_inplace(code):
        raise TypeError(f"{module}.{code.__name__} may be impure")
    return True


def is_pure_library(code: Any) -> bool:
    """Whether a library's class or function only computes. Of a module, whether any of it may."""
    module = module_of(code).lstrip("_")  # as `_operator` has the code of `operator`
    if isinstance(code, ModuleType):
        return module.partition(".")[0] in _PACKAGES
    if module == "builtins" and isinstance(code, type):
        return code in _BUILT_IN
    is_listed = module in _COMPUTING or f"{module}.".startswith(_WHOLE_PACKAGES)
    return is_listed and code.__name__.strip("_") not in _OUTSIDE


def may_write_to_arrays(objects: list[Any], names: set[str]) -> bool:
    """Whether the program's code among these objects may pass one of them as a function's `out`.

    NumPy takes that by position too, as in `np.sqrt(a, a)`. `names` are those that the code uses.
    """
    kinds = set(map(type, objects))
    has_arrays = any(issubclass(kind, np.ndarray) for kind in kinds)
    if not (has_arrays or any(issubclass(kind, Tensor) for kind in kinds)):
        return False
    functions: list[Any] = [
        one for one in objects if type(one) is np.ufunc or inspect.isroutine(one)
    ]
    if has_arrays or names & {"numpy", "asarray", "from_dlpack"}:  # which view a tensor as one
        for methods in map(vars, (np.ndarray, np.random.Generator)):
            functions += filter(callable, map(methods.get, names))
    own = (one for one in functions if type(one) is FunctionType and is_programs(one))
    counts = (_most_arguments(one.__code__) for one in own if one.__name__ not in _CONSTRUCTORS)
    most = sys.maxsize if partial in kinds else max(counts, default=0)
    return any("out" in _positional_parameters(function)[:most] for function in functions)


def _most_arguments(function: CodeType) -> int:
    """Of any call that it makes."""
    steps = [step for code in nested_code(function) for step in dis.get_instructions(code)]
    if any(step.opname == "CALL_FUNCTION_EX" for step in steps):
        return sys.maxsize
    return max((step.argval for step in steps if step.opname in ("CALL", "CALL_KW")), default=0)


def _positional_parameters(function: Any) -> list[str]:
    if type(function) is np.ufunc or function is np.nan_to_num:  # whose second is `copy`
        return ["input"] * getattr(function, "nin", 1) + ["out"]
    try:
        parameters = inspect.signature(function).parameters.values()
        return [
            one.name for one in parameters if one.kind != one.KEYWORD_ONLY and one.name != "self"
        ]
    except (TypeError, ValueError):  # Compiled code begins its documentation with them.
        listed = re.match(r"\s*[\w.]+\(([^*\n]*)", str(function.__doc__))
        return re.findall(r"(\w+)[^,]*", listed[1]) if listed else []


def _has_inplace(code: Any) -> bool:
    """Whether a function can be told by a plain argument to write to its input."""
    return isinstance(code, FunctionType) and "inplace" in code.__code__.co_varnames


@lru_cache(maxsize=1024)
def _is_pure(function: CodeType) -> bool:
    may_write = function.co_name in _CONSTRUCTORS
    constants = (value for code in nested_code(function) for value in code.co_consts)
    keywords = {name for value in constants if type(value) is tuple for name in value}
    if not may_write and keywords & {"out", "inplace"}:
        return False
    return not any(
        _reaches_outside(step) or (not may_write and _writes(step, function))
        for code in nested_code(function)
        for step in dis.get_instructions(code)
    )


def _reaches_outside(step: dis.Instruction) -> bool:
    is_named = step.opcode in dis.hasname and step.argval.strip("_") in _OUTSIDE
    return is_named or step.opname == "IMPORT_NAME"


def _writes(step: dis.Instruction, function: CodeType) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")
    if step.opname == "STORE_DEREF":
        return step.argval in function.co_freevars
    name = step.argval if step.opcode in dis.hasname else ""
    is_in_place = name.endswith("_") and not name.endswith("__")  # as torch names such methods
    return step.opname.startswith(_STORES) or name.strip("_") in _WRITING or is_in_place
