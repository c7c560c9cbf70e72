"""Overlap the copy and normalization of the next batch with the current training step."""

from prefetch import old_pickles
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

__version__ = "0.1.0"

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

old_pickles.register()
