"""Python runs this at the start of a script under `prefetch run`, and of the script's ranks.

It imports neither torch nor prefetch, as a script may first set variables that torch reads. That
is also why it names torch's private class itself.
"""

import atexit
import importlib.util
import os
import sys
from contextlib import suppress
from typing import Any

_has_started = False


class _Watcher:
    """An import hook that waits for the module of torch's DataLoader."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            module._BaseDataLoaderIter.__new__ = staticmethod(_new_iterator)

        spec.loader.exec_module = execute_and_hook
        return spec


def _new_iterator(kind: type, *arguments: Any, **options: Any) -> Any:
    """The first DataLoader that starts enables prefetch, in time for its own `__init__`."""
    global _has_started
    if not _has_started:
        _has_started = True
        spec = importlib.util.find_spec("prefetch")
        if spec is None:
            print(f"prefetch: it is not installed for {sys.executable}.", file=sys.stderr)
        elif not os.path.isdir(os.path.join(os.path.dirname(spec.origin or ""), "cli", "startup")):
            hider = spec.origin or spec.submodule_search_locations
            print(f"prefetch: it is off, as {hider} hides it. Rename that.", file=sys.stderr)
        else:
            importlib.import_module("prefetch.vision.attach.script").enable_from_environment()
    return object.__new__(kind)


def _say_if_idle() -> None:
    if not _has_started and os.environ.get("PREFETCH_RUN_PROCESS") == str(os.getpid()):
        print("prefetch: no DataLoader has started in the script's main process.", file=sys.stderr)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    atexit.register(_say_if_idle)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if "torch.utils.data.dataloader" in sys.modules:  # A `.pth` file has imported torch.
        _module: Any = sys.modules["torch.utils.data.dataloader"]
        _module._BaseDataLoaderIter.__new__ = staticmethod(_new_iterator)
    # This module hides the installation's own, which must still run.
    _this = sys.modules.pop(__name__)
    with suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _this)
