"""Errors in one line."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_ABSOLUTE_FOLDER = re.compile(r"(?<![\w./\\-])(?:/(?:[^\s/'\"]+/)+|[A-Za-z]:\\(?:[^\s\\'\"]+\\)+)")


class BadInput(Exception):
    """Something that the user can put right. It is shown without a traceback."""

    @property
    def line(self) -> str:
        # A DataLoader puts its worker's traceback in front of the message.
        return " ".join(str(self).rpartition(f"{type(self).__name__}: ")[2].split())


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    from_worker = "Original Traceback (most recent call last):" in lines
    return lines[-1] if from_worker else f"{type(error).__name__}: {lines[0]}"


@contextmanager
def releasing_workers() -> Iterator[None]:
    """A worker's error holds its DataLoader in a cycle, which takes seconds to collect."""
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def anonymous(text: str) -> str:
    """With file names in the place of absolute paths, for a document that people share."""
    return _ABSOLUTE_FOLDER.sub("", text)
