"""The source files that a module's machine code is made from."""

import hashlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]  # the folder that holds the package
_COMPILER = "prefetch.compiled.compiler", "prefetch.compiled.sources"
_IMPORT = re.compile(r"(?m)^(?:from|import) (prefetch[\w.]*)(?: import (\([^)]*|.*))?")


def read(module: str) -> dict[str, str]:
    """The source of `module`, of the compiler, and of all that they import from us at the top.

    No `__init__.py` is among them, as the compiler runs none.
    """
    sources: dict[str, str] = {}
    pending = [module, *_COMPILER]
    while pending:
        name = pending.pop()
        if name not in sources and file_of(name).is_file():
            sources[name] = file_of(name).read_text("utf-8")
            for parent, names in _IMPORT.findall(sources[name]):
                pending.append(parent)
                if not file_of(parent).is_file():
                    pending += (f"{parent}.{child}" for child in re.findall(r"\w+", names))
    return sources


def digest(sources: dict[str, str]) -> str:
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def file_of(module: str) -> Path:
    return ROOT / f"{module.replace('.', '/')}.py"
