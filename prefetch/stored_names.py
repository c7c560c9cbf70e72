"""Finds what stored pickles name, wherever it is today. Importing this imports no torch.

A pickle finds a class by its module's name. So an import hook supplies each module below that is
gone, and each name that its module no longer has. Code is free to move.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_CLASSES = {
    # First in e3398d8.
    "prefetch.normalize.formula": ["Formula"],
    "prefetch.normalize.normalize": ["Normalize"],
    "prefetch.offload.dataset": ["Plan"],
    "prefetch.offload.deferred": ["Normalization"],
    "prefetch.offload.wrap": ["_Rewrite"],
    "prefetch.shared.arena": ["Status"],
    "prefetch.stats.meter": ["Meter", "Span"],
    "prefetch.stats.paths": ["Paths"],
    "prefetch.stats.summary": ["Figures"],
    # First in 607bfb9.
    "prefetch.engine.extension": ["Extension"],
    "prefetch.stats.fast_paths": ["FastPaths"],
    "prefetch.transport.arena": ["Status"],
    "prefetch.vision.cache.cache": ["Cache", "CacheFigures"],
    "prefetch.vision.cache.store": ["Store"],
    "prefetch.vision.extension": ["Vision", "_Step"],
    "prefetch.vision.loaders.timm": ["Finish"],
    "prefetch.vision.obstacles": ["Obstacles"],
    "prefetch.vision.report": ["Report"],
    "prefetch.vision.session": ["Session"],
    "prefetch.vision.setup": ["VisionSetup"],
    "prefetch.vision.tensors.device_step": ["NormalizeRaw"],
    "prefetch.vision.tensors.normalization": ["Normalization"],
    "prefetch.vision.totals": ["Totals"],
}
_PACKAGES = {module.rpartition(".")[0] for module in _CLASSES}

# A loader's pickle names the public function that made it. These modules can repeat that call.
_FUNCTIONS = {
    "optimize": "prefetch.vision.attach.extension",
    "normalize_on_device": "prefetch.vision.attach.extension",
}


def options_for(function: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a `PrefetchLoader`, from those of the function that its pickle names."""
    if function == "PrefetchLoader":
        return options
    return dict(import_module(_FUNCTIONS[function]).options_for(function, options))


def register() -> None:
    sys.meta_path.insert(0, _Importer())


class _Importer:
    """A finder, and the loader of the modules that are gone."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CLASSES and name not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        spec.loader = copy.copy(spec.loader)  # A zip file's modules share theirs.
        vars(spec.loader)["create_module"] = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = _class_finder(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code."""


def _class_finder(module: str) -> Callable[[str], type]:
    def find(name: str) -> type:
        if name not in _CLASSES.get(module, ()):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from prefetch.old_pickles import successor  # which imports torch

        return successor(name)

    return find
