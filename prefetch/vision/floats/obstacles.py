"""Why a batch's normalization did not move to the device."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

NOTHING_FOUND = (
    "no image comes from a step that it knows, such as ToTensor, ToDtype, ConvertImageDtype or "
    "albumentations' Normalize"
)


class Kind(Enum):
    HINT = auto()  # floats were made, which may be a mask's and no loss
    UNKNOWN = auto()  # a Normalize ran in the worker, which may be a depth map's
    COMPUTED = auto()  # an image was lazy and normalized, and then had to be computed


class Obstacles(dict[Kind, str]):
    """The first obstacle of each kind that came up while one batch was loaded."""

    def verdict(self, are_normalized: Sequence[bool]) -> str | None:
        """The obstacle to report, if any. `are_normalized` has an item for each uint8 tensor."""
        if Kind.COMPUTED in self:
            return self[Kind.COMPUTED]
        if any(are_normalized) or (are_normalized and Kind.UNKNOWN not in self):
            return None
        return self.get(Kind.HINT) or self.get(Kind.UNKNOWN) or NOTHING_FOUND


def refusal(obstacle: str) -> str:
    return (
        f"normalize_on_device cannot apply: {obstacle}.\n"
        "Use prefetch.optimize, which takes any loader, or move the normalization yourself:\n"
        "    transform = Compose([..., PILToTensor()])  # no ToTensor, ToDtype or Normalize\n"
        "    loader = PrefetchLoader(loader, mean=MEAN, std=STD)\n"
        "What needs normalized images can run on the whole batch, in PrefetchLoader's transform=."
    )


def name_of(step: Any) -> str:
    return attribute_of(step, "__name__") or type(step).__name__


def attribute_of(step: Any, name: str) -> Any:
    """None if a transform lacks the attribute, whichever error its own `__getattr__` raises."""
    try:
        return getattr(step, name, None)
    except Exception:
        return None
