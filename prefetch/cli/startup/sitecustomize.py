"""Python runs this at the start of a script under `prefetch run`, and of its ranks and workers.

It imports neither torch nor prefetch, as a script may first set variables that torch reads. That
is also why it names torch's private class itself.
"""

import atexit
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from types import ModuleType
from typing import Any

_SCRIPT = "prefetch.vision.attach.script"


class _AfterImport:
    """An import hook that calls `action` with the module `name`, once that has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False  # Python holds its import lock during `find_spec`.

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A zip file's modules share their loader.
                self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec


class _Starter:
    """Enables prefetch as the first DataLoader starts, or an iterator is made without one."""

    def __init__(self) -> None:
        self._has_started = False
        self._lock = threading.Lock()

    def hook(self, dataloader: ModuleType) -> None:
        iterate = dataloader.DataLoader.__iter__

        @functools.wraps(iterate)
        def start_and_iterate(loader: object) -> object:
            self.start()
            return iterate(loader)

        dataloader.DataLoader.__iter__ = start_and_iterate
        dataloader._BaseDataLoaderIter.__new__ = staticmethod(self.new_iterator)

    def new_iterator(self, kind: type, *arguments: object, **options: object) -> object:
        self.start()
        return object.__new__(kind)

    def start(self) -> None:
        if not self._has_started:
            with self._lock:  # Another thread's loader waits here until it is covered too.
                if not self._has_started and (obstacle := _enable()):
                    print(f"prefetch: it is off, as {obstacle}.", file=sys.stderr)
                self._has_started = True

    def say_if_idle(self) -> None:
        if not self._has_started and os.environ.get("PREFETCH_RUN_PROCESS") == str(os.getpid()):
            print(
                "prefetch: no DataLoader has started in the script's main process.", file=sys.stderr
            )


def _enable() -> str | None:
    """Enable prefetch, or return why that is impossible."""
    spec = importlib.util.find_spec("prefetch")
    if spec is None:
        return f"it is not installed for {sys.executable}"
    if not _is_ours(spec.origin):
        return f"{spec.origin or spec.submodule_search_locations} hides it. Rename that"
    try:
        script = importlib.import_module(_SCRIPT)
    except Exception as error:  # as when the project has a module named after a library of ours
        return f"importing it failed with {error!r}"
    script.enable_from_environment()
    return None


def _is_ours(origin: str | None) -> bool:
    return os.path.isdir(os.path.join(os.path.dirname(origin or ""), "cli", "startup"))


class _StandardLibrary:
    """An import hook that finds the standard modules that the project's own would hide.

    Attributes:
        hidden: Their names, such as `resource` or `secrets`.
    """

    def __init__(self) -> None:
        home = os.path.dirname(os.__file__)
        project = list(takewhile(lambda folder: folder != home, sys.path))
        self._folders = sys.path[len(project) :]
        self.hidden = {name for name in sys.stdlib_module_names if _is_hidden(name, project)}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if name in self.hidden else None

    def unload(self) -> dict[str, ModuleType]:
        """Take the modules of those names out of `sys.modules`, and return them."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self.hidden]
        return {name: sys.modules.pop(name) for name in names}


def _is_hidden(name: str, folders: Sequence[str]) -> bool:
    """Whether `import name` gives a module in one of these folders."""
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.origin is None:
        return False
    return name not in sys.modules or getattr(sys.modules[name], "__file__", None) == spec.origin


def _import_past_the_project(package: ModuleType) -> None:
    """If the project hides standard modules, import our code now, with the standard ones."""
    standard = _StandardLibrary()
    if not standard.hidden or not _is_ours(package.__file__):
        return
    projects = standard.unload()
    sys.meta_path.insert(0, standard)
    try:
        importlib.import_module(_SCRIPT).import_everything()
    finally:
        sys.meta_path.remove(standard)
        standard.unload()
        sys.modules.update(projects)


def _run_hidden_sitecustomize() -> None:
    """This module hides the user's or the installation's own, which must still run."""
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _starter = _Starter()
    atexit.register(_starter.say_if_idle)
    sys.meta_path.insert(0, _AfterImport("prefetch", _import_past_the_project))
    sys.meta_path.insert(0, _AfterImport("torch.utils.data.dataloader", _starter.hook))
    if _dataloader := sys.modules.get("torch.utils.data.dataloader"):  # from a `.pth` file
        _starter.hook(_dataloader)
    _run_hidden_sitecustomize()
