"""The errors that the commands raise, and how an error becomes one line of output."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_ABSOLUTE_FOLDER = re.compile(r"(?<![\w./\\-])(?:/(?:[^\s/'\"]+/)+|[A-Za-z]:\\(?:[^\s\\'\"]+\\)+)")


class BadInput(Exception):
    """An error that the user can fix. It is shown without a traceback."""

    @property
    def line(self) -> str:
        # A DataLoader puts its worker's traceback in front of the message.
        return " ".join(str(self).rpartition(f"{type(self).__name__}: ")[2].split())


class Skipped(Exception):
    """A check, or a row of `bench`, cannot run here. The message says why."""


class WrongResult(Exception):
    """A check, or a row of `bench`, gave wrong values."""


def describe(error: BaseException) -> str:
    """The error's type and message in one line, also if a worker raised it."""
    lines = str(error).strip().splitlines() or [""]
    from_worker = "Original Traceback (most recent call last):" in lines
    return lines[-1] if from_worker else f"{type(error).__name__}: {lines[0]}"


@contextmanager
def releasing_workers() -> Iterator[None]:
    """Clear the frames of an error on its way out, so that its DataLoader stops at once.

    A worker's error holds the DataLoader in a reference cycle, which takes seconds to collect.
    """
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def without_folders(text: str) -> str:
    """Shorten absolute paths to file names, since people share our documents."""
    return _ABSOLUTE_FOLDER.sub("", text)
