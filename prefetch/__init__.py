"""Overlap the copy and normalization of the next batch with the current training step.

Each name is imported at its first use, as `prefetch run` must start a script without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from prefetch import stored_names

__version__ = "0.2.0"

__all__ = [
    "Download",
    "Figures",
    "Normalize",
    "PrefetchLoader",
    "Ranks",
    "Stats",
    "Timer",
    "enable",
    "get_device",
    "normalize_on_device",
    "optimize",
    "register_container",
    "to_cpu",
    "to_cpu_async",
    "to_device",
    "to_numpy",
]

if TYPE_CHECKING:
    from prefetch import augment as augment
    from prefetch import distributed as distributed
    from prefetch.batch.tree import register_container
    from prefetch.device import get_device
    from prefetch.loader import PrefetchLoader
    from prefetch.normalize import Normalize
    from prefetch.stats.figures import Figures
    from prefetch.stats.summary import Ranks, Stats
    from prefetch.stats.timer import Timer
    from prefetch.transfer.download import Download, to_cpu, to_cpu_async, to_numpy
    from prefetch.transfer.upload import to_device
    from prefetch.vision.api import enable, normalize_on_device, optimize
else:
    _EXPORTS = {
        "batch.tree": ["register_container"],
        "device": ["get_device"],
        "loader": ["PrefetchLoader"],
        "normalize": ["Normalize"],
        "stats.figures": ["Figures"],
        "stats.summary": ["Ranks", "Stats"],
        "stats.timer": ["Timer"],
        "transfer.download": ["Download", "to_cpu", "to_cpu_async", "to_numpy"],
        "transfer.upload": ["to_device"],
        "vision.api": ["enable", "normalize_on_device", "optimize"],
    }

    def __getattr__(name: str) -> object:
        if name in ("augment", "distributed"):
            return import_module(f"{__name__}.{name}")
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


stored_names.register()
