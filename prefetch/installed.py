"""Tells the program's own code from that of installed libraries."""

import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType

_OURS = Path(__file__).parent


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    """Whether it is a library's. A name is no evidence, as a project may have its `datasets`."""
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    folders = _OURS, sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")
    return any(path.is_relative_to(folder) for folder in folders)


def is_programs(code: type | ModuleType | FunctionType) -> bool:
    """Whether the program itself has defined this class, module or function."""
    if isinstance(code, FunctionType):
        return not is_installed(code.__code__.co_filename)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    names = vars(module or sys)
    if (file := names.get("__file__")) is None:  # as in a notebook, or else built in
        return names.get("__spec__") is None
    return names.get("__name__") == "__main__" or not is_installed(file)
