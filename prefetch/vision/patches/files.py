"""Python's own functions for files, which find them read ahead or cached."""

import os
from typing import Any

from prefetch.vision.cache.origin import FilePath
from prefetch.vision.context import current, timed
from prefetch.vision.patching import Function
from prefetch.vision.read.unreadable import blame_file


def open_file(original: Function, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    files = current().files
    with timed("reading"):
        if not isinstance(file, FilePath):
            return original(file, mode, *args, **kwargs)
        if mode not in ("r", "rt", "rb"):
            if os.path.exists(file) and "a" not in str(mode):
                files.read_unopened()  # It may overwrite one that a plan still needs.
            return original(file, mode, *args, **kwargs)
        if len(args) > 4 or "opener" in kwargs:
            return original(file, mode, *args, **kwargs)
        path = files.unreadable.last_opened = os.fspath(file)
        found = files.ahead.take(path)
        is_plain = mode == "rb" and not kwargs and args in ((), (-1, None, None, None))
        if is_plain and files.policy and (stream := files.open_cached(path, found)):
            return stream
        if found is not None and found.is_open:
            kwargs["opener"] = lambda *_: found.detach()
        try:
            return original(file, mode, *args, **kwargs)
        except OSError as error:
            if mode == "rb":
                blame_file(error, path)
            raise


def change_files(original: Function, *args: Any, **kwargs: Any) -> Any:
    current().files.read_unopened()  # A plan may still need one that this changes or removes.
    return original(*args, **kwargs)


def read_bytes(original: Function, self: Any) -> Any:
    try:
        with timed("reading"):
            return original(self)
    except OSError as error:
        blame_file(error, self)
        raise
