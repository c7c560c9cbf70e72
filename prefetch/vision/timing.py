"""Times each step of a transform under its own name, whoever calls it."""

import sys
from types import FunctionType
from typing import Any

import torch

from prefetch.vision.context import active, timed
from prefetch.vision.floats.obstacles import attribute_of, name_of
from prefetch.vision.patching import Function, Replacement


class StepTimer:
    """Wraps the `__call__` of the steps' classes, for one timed batch."""

    def __init__(self) -> None:
        self._wrapped: list[Replacement] = []

    def start(self) -> None:
        """Time torchvision's own steps."""
        if (v2 := sys.modules.get("torchvision.transforms.v2")) is not None:
            self._wrap(v2.Transform)
        if (v1 := sys.modules.get("torchvision.transforms.transforms")) is not None:
            for name in v1.__all__:
                self._wrap(getattr(v1, name))

    def add(self, steps: object) -> None:
        """Time the classes of a container's steps too."""
        if isinstance(steps, list | tuple | torch.nn.ModuleList | torch.nn.Sequential):
            for step in steps:
                self._wrap(type(step))

    def stop(self) -> None:
        while self._wrapped:
            self._wrapped.pop().undo()

    def _wrap(self, kind: type) -> None:
        # As the class stores it: `kind.__call__` would hide that a method is static.
        call = None
        for base in kind.__mro__:
            if (call := vars(base).get("__call__")) is not None:
                break
        is_container = kind.__name__ == "Compose"
        if type(call) is FunctionType and not hasattr(call, "is_timed") and not is_container:
            self._wrapped.append(replacement := Replacement(kind, "__call__", _timed(call)))
            replacement.apply()


def _timed(call: Function) -> Function:
    def timed_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or active.session is None or not active.report.stopwatch:
            return call(self, *args, **kwargs)
        is_sequential = isinstance(self, torch.nn.Sequential)
        active.session.timer.add(self if is_sequential else attribute_of(self, "transforms"))
        with timed(name_of(self)):
            return call(self, *args, **kwargs)

    vars(timed_call).update(is_timed=True, __wrapped__=call)
    return timed_call
