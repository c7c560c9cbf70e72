"""What `iter(loader)` returns."""

from collections.abc import Callable
from typing import Any

from prefetch.engine.epoch import Epoch


class Batches:
    """The iterator that users get. Owns one epoch, and is for one thread at a time.

    `start` is what `Engine.open` returned. The first `next()` calls it, which starts the reading.
    """

    def __init__(self, start: Callable[[], Epoch], length: Callable[[], int]) -> None:
        self._length = length
        self._epoch: Epoch | None = None
        self._start = start

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._epoch is None:
            self._epoch = self._start()
        return next(self._epoch)

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True
