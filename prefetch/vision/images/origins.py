"""From what a reader was given, a path or an open file, to its bytes."""

import io
import os
import weakref
from collections import deque
from typing import Any

from prefetch.vision.cache import Encoded, EncodedFile

_PATH = str | bytes | os.PathLike
_MAX_UNREAD_FILES = 64
_unread_files: deque[weakref.ref[EncodedFile]] = deque()


def path_of(file: Any) -> str | bytes:
    """The path, if `file` is one."""
    return os.fspath(file) if isinstance(file, _PATH) else ""


def name_of(file: Any) -> str:
    """The file's name for a message, if it has one."""
    name = file if isinstance(file, _PATH) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, _PATH) else ""


def unread(file: Any) -> EncodedFile | None:
    """The origin of a file on disk, which the cache can look up without reading it."""
    try:
        if type(file) is io.BufferedReader and isinstance(file.name, _PATH):
            origin = EncodedFile(file.name, file.fileno())
        elif isinstance(file, _PATH):
            origin = EncodedFile(file)
        else:
            return None
        # Each holds a descriptor until it is read, and a dataset may keep any number of images.
        _unread_files.append(weakref.ref(origin))
        if len(_unread_files) > _MAX_UNREAD_FILES and (oldest := _unread_files.popleft()()):
            _ = oldest.data
    except (OSError, ValueError, AttributeError):
        return None
    return origin


def read(file: Any, signatures: tuple[bytes, ...]) -> Encoded | None:
    """The content, if it starts with one of `signatures`. Errors are left to the reader."""
    try:
        if not isinstance(file, _PATH):
            return _read_stream(file, signatures)
        if os.path.isfile(file):  # a pipe could not be read again
            with open(file, "rb", buffering=0) as stream:
                return _read_stream(stream, signatures)
    except (OSError, ValueError, AttributeError):
        pass
    return None


def _read_stream(stream: Any, signatures: tuple[bytes, ...]) -> Encoded | None:
    stream.seek(0)
    start = stream.read(4)
    stream.seek(0)
    is_wanted = isinstance(start, bytes) and start.startswith(signatures)
    return Encoded(stream.read()) if is_wanted else None


def add_name(error: BaseException, name: str) -> None:
    """Say which file an error is about. Its type and arguments stay the reader's own."""
    note = f"While reading the image {name}"
    if name and name not in str(error) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)
