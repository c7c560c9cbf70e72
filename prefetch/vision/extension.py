"""What `optimize` adds to a `PrefetchLoader`, and what it reports."""

from typing import Any

from torch import Tensor

from prefetch.engine.extension import Extension
from prefetch.transfer.staging import Staged
from prefetch.vision.collate import UINT8
from prefetch.vision.device import NormalizeRaw
from prefetch.vision.loaders import timm
from prefetch.vision.obstacles import NOTHING_FOUND
from prefetch.vision.session import Fidelity
from prefetch.vision.setup import VisionSetup

_NEVER_MET = {
    "decode": "no image is decoded by a reader that it knows",
    "resize": "no image is resized by a step that it knows",
    "normalization": NOTHING_FOUND,
    "cache": "nothing is decoded from files or bytes",
}


class Vision(Extension):
    """Owns one loader's setup and its step on the device. Any thread may ask for the figures."""

    worker_setup: VisionSetup

    def __init__(self, setup: VisionSetup, options: dict[str, Any]) -> None:
        self.worker_setup = setup
        self._step = _Step(setup, options)
        self.steps = (self._step,)
        own = ("mean", "std", "max_value")
        self._normalizes_anyway = any(options.get(name) is not None for name in own)

    @property
    def fidelity(self) -> Fidelity:
        return self.worker_setup.settings.fidelity

    def paths(self) -> dict[str, str]:
        setup = self.worker_setup
        names = ("normalization",) if setup.settings.strict else _NEVER_MET
        paths = {name: setup.totals.state_of(name) or self._unmet(name) for name in names}
        if setup.timm_loader is not None:
            paths["normalization"] = f"on: {UINT8}"
        elif self._normalizes_anyway and paths["normalization"].startswith("off"):
            del paths["normalization"]  # the loader's own entry stands
        if (kernel := self._step.path) and "normalization" in paths:
            paths["normalization"] = paths["normalization"].replace(UINT8, f"{UINT8}, {kernel}")
        return paths

    def sample_times(self) -> dict[str, float]:
        """Mean seconds a sample by stage, in recent batches. They add up to the whole."""
        return self.worker_setup.totals.sample_times()

    def cache_figures(self) -> Any:
        """None without a cache."""
        cache = self.worker_setup.settings.cache
        return None if cache is None else cache.figures(self.worker_setup.totals.counts())

    def _unmet(self, name: str) -> str:
        setup = self.worker_setup
        if name == "cache" and setup.settings.cache is None:
            return "off: cache=True is not given"
        unmet = _NEVER_MET[name] if setup.totals.has_reports else "not started"
        return f"off: {setup.obstacle or unmet}"


class _Step:
    def __init__(self, setup: VisionSetup, options: dict[str, Any]) -> None:
        self._setup = setup
        self._raw = NormalizeRaw(options, for_all_images=setup.settings.strict)
        self._timm = timm.Finish(channels_last=options.get("channels_last", False))

    @property
    def path(self) -> str | None:
        return self._timm.normalize.path or self._raw.path

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        self._raw(leaves, staged)
        if self._setup.timm_loader is not None:
            leaves[0] = self._timm(self._setup.timm_loader, leaves[0])
