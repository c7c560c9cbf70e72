"""The keys and the metadata of the entries that hold images.

A file's main entry has what Pillow knows of it, and its first cached pixels: the decoded image, or
the result of a fixed resize. So most images take one lookup. Other pixels get entries of their own.
"""

import ast
import functools
import json
import marshal
import pickle
from typing import Any, NamedTuple

import PIL
from PIL import features
from xxhash import xxh3_64_digest

from prefetch.vision.cache.entry import PACKED, Entry
from prefetch.vision.formats import jpeg
from prefetch.vision.plan import Box, Size

_LIBRARIES = [str(features.version(name)) for name in ("libjpeg_turbo", "jpg", "webp")]
_DECODERS = f"Pillow {PIL.__version__} {' '.join(_LIBRARIES)}, {jpeg.DECODER}"

KEY_VERSION = " v3"  # The first release's keys lack it.
# The cache's recipe for a main entry, by Pillow's `LOAD_TRUNCATED_IMAGES`.
MAIN_KEYS = {flag: f"{_DECODERS}, truncated {flag}{KEY_VERSION}" for flag in (False, True)}
WHOLE = "1/1"  # the recipe of the image at its full scale


class Notes(NamedTuple):
    """An entry's metadata.

    Attributes:
        is_checked: `formats.check` has passed the file. Otherwise Pillow has decoded it before.
        opened, loaded: From `pillow_state`. Another library keeps its `Arrangement` in `loaded`.
        recipe: Names the pixels. Those of a scale, such as "1/2", lie as the decoder gave them.
        window: The part of a resize's result that the pixels are. Those lie channel by channel.
        tiles: How Pillow would decode the file, unless a program changes that.
        prefix: The file's first bytes, by which Pillow picks a plugin.
        packed: The header of a JPEG's packed form, if the array is its body and not pixels.
    """

    size: Size
    mode: str
    is_checked: bool
    opened: bytes = b""
    loaded: bytes = b""
    recipe: str = ""
    window: Box | None = None
    tiles: list[tuple[Any, ...]] | None = None
    prefix: bytes = b""
    packed: bytes = b""

    def pack(self) -> bytes:
        window: Any = self.window and tuple(map(int, self.window))  # NumPy's would become bytes
        return PACKED * bool(self.packed) + marshal.dumps(tuple(self._replace(window=window)), 4)


@functools.lru_cache(maxsize=1)  # A hit asks when it opens its image, and when it loads it.
def _unpack(metadata: bytes) -> Notes:
    return Notes(*marshal.loads(metadata.removeprefix(PACKED)))


def notes_of(entry: Entry) -> Notes | None:
    """The notes of an entry of any release. None if it has none, or they are damaged."""
    metadata = entry.metadata
    if entry.is_banded:
        return _unpack(metadata)
    if xxh3_64_digest(metadata[8:]) == metadata[:8]:  # the second format, with its own checksum
        return Notes(*marshal.loads(metadata[8:]))._replace(opened=b"")
    if not metadata.startswith(b"[") or entry.read() is None:
        return None
    format, mode, width, height, is_checked, _, extras, recipe = json.loads(metadata)
    info = ast.literal_eval(extras)[0] if extras else {}
    text = {name: value for name, value in info.items() if isinstance(value, str)}
    loaded = pickle.dumps(({"_text": text} if format == "PNG" else {}, info))
    return Notes((width, height), mode, is_checked, b"", loaded, recipe)
