"""What stands in the way of moving the normalization, and how the user is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_noted: ContextVar[list[str] | None] = ContextVar("obstacles", default=None)


def refusal(obstacle: str) -> str:
    return (
        f"normalize_on_device cannot apply: {obstacle}.\n"
        "Wrap the loader in a plain PrefetchLoader, or move the normalization yourself:\n"
        "    transform = Compose([..., PILToTensor()])  # no ToTensor, ToDtype or Normalize\n"
        "    loader = PrefetchLoader(loader, mean=MEAN, std=STD)\n"
        "What needs normalized images can run on the whole batch, in PrefetchLoader's transform=."
    )


@contextmanager
def deferring() -> Iterator[None]:
    """Have transforms leave out their normalization, and raise the first obstacle at the end.

    Raising on the spot would not do: many datasets catch every error and load another sample.
    """
    noted: list[str] = []
    token = _noted.set(noted)
    try:
        yield
    finally:
        _noted.reset(token)
    if noted:
        raise ValueError(refusal(noted[0]))


def is_deferring() -> bool:
    return _noted.get() is not None


def note(obstacle: str) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(obstacle)
