"""A file object that opens its file at first use, which a cache hit never makes."""

import io
import os
from typing import Any

from prefetch.vision.cache import EncodedFile


class UnopenedFile(io.RawIOBase):
    """The raw file under what `open(path, "rb")` returns.

    Attributes:
        source: The file's `CachedImage`.
        is_header_known: Whether an image relies on what the cache says of the file.
    """

    mode = "rb"
    is_header_known = False
    opened: io.FileIO | None = None

    def __init__(self, name: str | bytes, origin: EncodedFile, source: Any) -> None:
        self.name, self.source, self._origin = name, source, origin

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return 0 if self.opened is None else self.opened.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file().seek(offset, whence)

    def readinto(self, buffer: Any) -> int | None:
        return self._file().readinto(buffer)

    def readall(self) -> bytes:
        return self._file().readall()

    def fileno(self) -> int:
        return self._file().fileno()

    def close(self) -> None:
        super().close()
        self.source = self._origin = None  # type: ignore[assignment]
        if self.opened is not None:
            self.opened.close()

    def _file(self) -> io.FileIO:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self.opened is None:
            file = io.FileIO(self._origin.detach())
            if self.is_header_known and not self._origin.is_unchanged(file.fileno()):
                file.close()
                raise OSError(
                    f"{self.name!r} has changed since its image was opened. Use cache=False for "
                    "files that change meanwhile."
                )
            self.opened = file
        return self.opened
