"""Reads the pickles of earlier releases.

Those of e3398d8 and 607bfb9 hold a loader's internal objects. Only the attributes that those
objects had then are read.
"""

from typing import Any

from prefetch.extension import Extension
from prefetch.normalize import Normalize
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.figures import CacheFigures, Figures
from prefetch.stats.meter import Meter
from prefetch.transport.arena import Status


def successor(name: str) -> type:
    """The class that loads what a release has pickled as `name`."""
    return _SUCCESSORS.get(name, _Attributes)


def accepted_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop a `cache_size` that has no cache, which 0cd72e8 ignored and is now an error."""
    if "cache_size" in options and not options.get("cache"):
        return options | {"cache_size": None}
    return options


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
        settings = extension.settings if isinstance(extension, _Vision) else None
        if settings is not None and settings["strict"]:
            function, step = "normalize_on_device", vars(vars(vars(extension)["_step"])["_raw"])
            options = options | {"dtype": step["_dtype"], "channels_last": step["_channels_last"]}
        elif settings is not None:
            function, options = "optimize", options | {"fidelity": settings["fidelity"]}
            if settings["cache"] is not None:
                cache = vars(settings["cache"])
                options |= {"cache": cache["_folder"] or True, "cache_size": cache["_limit"]}
    return {"function": function, "loader": loader, "device": device, "options": options}


class _Vision(Extension):
    """607bfb9's extension. It reports every path as not started, as that did after unpickling."""

    @property
    def settings(self) -> dict[str, Any]:
        return vars(vars(self)["worker_setup"].settings)

    def paths(self) -> dict[str, str]:
        others = () if self.settings["strict"] else ("decode", "resize", "cache")
        return dict.fromkeys(("normalization", *others), "off: not started")

    def cache_figures(self) -> CacheFigures | None:
        cache = self.settings["cache"]
        return None if cache is None else CacheFigures(0, 0, 0, vars(cache)["budget"])


class _Attributes:
    """Stands in for a class that is gone. It takes any arguments, and keeps the attributes."""

    def __new__(cls, *arguments: Any) -> "_Attributes":
        return super().__new__(cls)


class _Paths(FastPaths):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["device"], state["_normalize"], Extension())
        vars(self).update(state)


_SUCCESSORS: dict[str, type] = {
    "CacheFigures": CacheFigures,
    "Extension": Extension,
    "FastPaths": FastPaths,
    "Figures": Figures,
    "Meter": Meter,
    "Normalize": Normalize,
    "Paths": _Paths,
    "Status": Status,
    "Vision": _Vision,
}
