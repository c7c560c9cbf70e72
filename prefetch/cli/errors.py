"""The errors that the commands raise, and how an error becomes one line of output."""

import re

_ABSOLUTE_FOLDER = re.compile(r"(?<![\w./\\-])(?:/(?:[^\s/'\"]+/)+|[A-Za-z]:\\(?:[^\s\\'\"]+\\)+)")


class BadInput(Exception):
    """An error that the user can fix. It is shown without a traceback."""

    @property
    def line(self) -> str:
        # A DataLoader puts its worker's traceback in front of the message.
        return " ".join(str(self).rpartition(f"{type(self).__name__}: ")[2].split())


class Finding(Exception):
    """Why a check, or a row of `bench`, has not passed."""


class Skipped(Finding):
    """It cannot run here."""


class WrongResult(Finding):
    """It gave wrong values."""


class Inconclusive(Finding):
    """A race check found nothing wrong, but neither did its control."""


def describe(error: BaseException) -> str:
    """The error in one line, also if a worker raised it."""
    if isinstance(error, Finding):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    from_worker = "Original Traceback (most recent call last):" in lines
    return lines[-1] if from_worker else f"{type(error).__name__}: {lines[0]}"


def without_folders(text: str) -> str:
    """Shorten absolute paths to file names, since people share our documents."""
    return _ABSOLUTE_FOLDER.sub("", text)
