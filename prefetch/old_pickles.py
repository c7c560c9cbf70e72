"""Reads the pickles of releases e3398d8 and 607bfb9, which hold a loader's internal objects.

Only the attributes that those objects had then are read, and none of their methods is called.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from prefetch.extension import Extension
from prefetch.stats.fast_paths import FastPaths
from prefetch.transport.arena import Status


def loader_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Take a loader's own entries out of `state`, and return them as `__getstate__` now does."""
    function, options = "PrefetchLoader", state.pop("_options")
    if "_pipeline" in state:  # e3398d8
        loader, device, rewrite = state.pop("_pipeline")
        if rewrite is not None:
            function = "normalize_on_device"
            found = ("mean", "std", "max_value", "channel_dim", "images")
            options = options | dict.fromkeys(found)
    else:
        loader, device = state.pop("_wrapped"), state.pop("_engine")
        extension = state.pop("_extension")
        settings = _settings_of(extension)
        if settings is not None and settings["strict"]:
            function, step = "normalize_on_device", vars(vars(vars(extension)["_step"])["_raw"])
            options = options | {"dtype": step["_dtype"], "channels_last": step["_channels_last"]}
        elif settings is not None:
            function, options = "optimize", options | {"fidelity": settings["fidelity"]}
            if settings["cache"] is not None:
                cache = vars(settings["cache"])
                options |= {"cache": cache["_folder"] or True, "cache_size": cache["_limit"]}
    return {"function": function, "loader": loader, "device": device, "options": options}


def repair_paths(paths: FastPaths) -> None:
    """Replace the extension that came with a pickle of `Stats`."""
    if (settings := _settings_of(paths.extension)) is not None:
        paths.extension = _NotStarted(settings)


def _settings_of(extension: Any) -> dict[str, Any] | None:
    setup = vars(extension).get("worker_setup")
    return None if setup is None else vars(vars(setup)["settings"])


class _NotStarted(Extension):
    """Reports every path as not started, as 607bfb9 did after unpickling."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._is_strict, self._cache = settings["strict"], settings["cache"]

    def paths(self) -> dict[str, str]:
        others = () if self._is_strict else ("decode", "resize", "cache")
        return dict.fromkeys(("normalization", *others), "off: not started")

    def cache_figures(self) -> Any:
        from prefetch.stats.figures import CacheFigures

        return None if self._cache is None else CacheFigures(0, 0, 0, vars(self._cache)["budget"])


class _Attributes:
    """Stands in for a class that is gone. It takes any arguments, and keeps the attributes."""

    def __new__(cls, *arguments: Any) -> "_Attributes":
        return super().__new__(cls)


class _Paths(FastPaths):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["device"], state["_normalize"], Extension())
        vars(self).update(state)


_NAMED = {
    # By e3398d8.
    "offload.dataset": "Plan",
    "offload.deferred": "Normalization",
    "offload.wrap": "_Rewrite",
    "shared.arena": "Status",
    "stats.paths": "Paths",
    # By 607bfb9.
    "engine.extension": "Extension",
    "vision.cache.cache": "Cache",
    "vision.cache.store": "Store",
    "vision.extension": "Vision _Step",
    "vision.loaders.timm": "Finish",
    "vision.obstacles": "Obstacles",
    "vision.report": "Report",
    "vision.session": "Session",
    "vision.setup": "VisionSetup",
    "vision.tensors.device_step": "NormalizeRaw",
    "vision.tensors.normalization": "Normalization",
    "vision.totals": "Totals",
}
_STILL_USED = {"Extension": Extension, "Status": Status, "Paths": _Paths}


def register() -> None:
    """Let pickle find every class that those releases name. What exists is left as it is."""
    for path, names in _NAMED.items():
        try:
            module = import_module(f"prefetch.{path}")
        except ModuleNotFoundError as error:
            if not f"prefetch.{path}".startswith(str(error.name)):
                raise
            module = sys.modules[f"prefetch.{path}"] = ModuleType(f"prefetch.{path}")
        for name in names.split():
            vars(module).setdefault(name, _STILL_USED.get(name, _Attributes))
