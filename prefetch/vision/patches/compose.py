"""Torchvision's containers: names the step that runs, and spares v2's steps their pytrees."""

from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from prefetch.vision.context import active, current, timed
from prefetch.vision.floats.obstacles import name_of
from prefetch.vision.patching import Function

_IMAGES = PIL.Image.Image, Tensor


def compose(original: Function, self: Any, img: Any) -> Any:
    steps, session = self.transforms, current()
    state, is_timed = session.tensors, active.report.stopwatch is not None
    if is_timed:
        session.timer.add(steps)
    outer = state.step
    try:
        for step in steps:
            state.step = step
            if is_timed:
                with timed(name_of(step)):
                    img = step(img)
            else:
                img = step(img)
    finally:
        state.step = outer
    return img


def compose_v2(original: Function, self: Any, *inputs: Any) -> Any:
    if len(inputs) == 1:
        return compose(original, self, *inputs)
    if active.report.stopwatch is not None:
        current().timer.add(self.transforms)
    return original(self, *inputs)


def forward_v2(original: Function, self: Any, *inputs: Any, by_chance: bool = False) -> Any:
    """Run a v2 step on one image without flattening it as a pytree, which is most of the cost."""
    if len(inputs) != 1 or not isinstance(image := inputs[0], _IMAGES):
        return original(self, *inputs)
    current().has_gained = True  # even for a tiny image
    self.check_inputs([image])
    if by_chance and _is_skipped(self.p):
        return image
    if self._needs_transform_list([image])[0]:
        return self.transform(image, self.make_params([image]))
    self.make_params([])  # for its draws and its errors
    return image


def _is_skipped(p: Any) -> Any:
    """`torch.rand(1) >= p` without a second tensor."""
    draw = torch.rand(1)
    is_usual = type(p) is float and draw.dtype is torch.float32
    return draw.item() >= in_float32(p) if is_usual else draw >= p


@lru_cache(maxsize=64)
def in_float32(probability: float) -> float:
    """Round a probability to float32, as torch does when it compares a draw with it."""
    return float(np.float32(probability))
