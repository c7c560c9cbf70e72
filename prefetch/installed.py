"""Tells whose code something is: the program's own, or which installed library's."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_OURS = Path(__file__).parent


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    """Whether it is a library's. A name is no evidence, as a project may have its `datasets`."""
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    folders = _OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")
    return any(path.is_relative_to(folder) for folder in folders)


def module_of(code: Any) -> str:
    """The name of the module that defines a function or a class, or of a module itself."""
    if isinstance(code, FunctionType):  # By its globals, as `functools.wraps` copies `__module__`.
        return str(code.__globals__.get("__name__"))
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__ or "builtins")


def package_of(code: Any) -> str:
    return module_of(code).partition(".")[0]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)


@lru_cache(maxsize=1024)
def global_names(function: CodeType) -> tuple[str, ...]:
    """Those that it reads or assigns."""
    steps = (step for code in nested_code(function) for step in dis.get_instructions(code))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")))


def is_programs(code: type | ModuleType | FunctionType) -> bool:
    """Whether the program itself has defined this class, module or function."""
    if isinstance(code, FunctionType):
        return not is_installed(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    names = vars(module or sys)
    if (file := names.get("__file__")) is None:  # as in a notebook, or else built in
        return names.get("__spec__") is None
    return names.get("__name__") == "__main__" or not is_installed(file)
