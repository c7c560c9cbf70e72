"""Stand-ins for the classes that pickles of the first release name, and that have since moved."""

import sys
from types import ModuleType
from typing import Any

from prefetch.engine.extension import Extension
from prefetch.stats.fast_paths import FastPaths
from prefetch.transport.arena import Status
from prefetch.vision import normalize_on_device


class _Paths(FastPaths):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["device"], state["_normalize"], Extension())
        vars(self).update(state)


class _Unused:
    def __new__(cls, *fields: Any) -> "_Unused":
        return super().__new__(cls)


class _Rewrite:
    """Marked a loader as made by `normalize_on_device`, which had filled in these options."""

    def make_again(self, loader: Any, device: Any, options: dict[str, Any]) -> Any:
        found = ("mean", "std", "max_value", "channel_dim", "images")
        given = {name: value for name, value in options.items() if name not in found}
        return normalize_on_device(loader, device, **given)


_MOVED: dict[str, dict[str, type]] = {
    "offload": {},
    "offload.dataset": {"Plan": _Unused},
    "offload.deferred": {"Normalization": _Unused},
    "offload.wrap": {"_Rewrite": _Rewrite},
    "shared": {},
    "shared.arena": {"Status": Status},
    "stats.paths": {"Paths": _Paths},
}


def register() -> None:
    for name, classes in _MOVED.items():
        module = sys.modules[f"prefetch.{name}"] = ModuleType(f"prefetch.{name}")
        vars(module).update(classes)
