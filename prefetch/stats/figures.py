"""The counts and times of one epoch, or of several, and the verdict that follows from them."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from prefetch.sizes import format_size

NEGLIGIBLE_WAIT = 0.05

Bottleneck = Literal["loader", "copy", "compute"]


@dataclass(frozen=True)
class Figures:
    """Counts and seconds. The stages overlap, so their times do not add up to the loop's."""

    batches: int = 0
    bytes: int = 0
    startup_seconds: float = 0.0
    read_seconds: float = 0.0
    stage_seconds: float = 0.0
    copy_seconds: float = 0.0
    transform_seconds: float = 0.0
    step_seconds: float = 0.0
    loader_wait_seconds: float = 0.0
    copy_wait_seconds: float = 0.0

    @property
    def wait_seconds(self) -> float:
        return self.loader_wait_seconds + self.copy_wait_seconds

    @property
    def wait_fraction(self) -> float:
        """The share of the loop spent waiting for a batch, start-up apart."""
        loop = self.wait_seconds + self.step_seconds
        return self.wait_seconds / loop if loop else 0.0

    @property
    def bottleneck(self) -> Bottleneck | None:
        """What limits the loop, or None until a step has been timed."""
        if not self.step_seconds:
            return None
        if self.wait_fraction < NEGLIGIBLE_WAIT:
            return "compute"
        return "loader" if self.loader_wait_seconds >= self.copy_wait_seconds else "copy"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"wait_fraction": self.wait_fraction, "bottleneck": self.bottleneck}


@dataclass(frozen=True)
class CacheFigures:
    """A loader's hits and misses, in images, and the whole cache's size and budget, in bytes.

    Attributes:
        packed: How many of those images were read from packed entries, or stored as such.
    """

    hits: int
    misses: int
    size: int
    budget: int
    packed: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def __str__(self) -> str:
        packed = f", {self.packed / (self.hits + self.misses):.0%} packed" if self.packed else ""
        return (
            f"{self.hit_rate:.0%} hits ({self.hits:,} of {self.hits + self.misses:,}), "
            f"{format_size(self.size)} of {format_size(self.budget)}{packed}"
        )
