"""Keeps decoded images in files, which all processes of a machine read through the page cache."""

from prefetch.vision.cache.cache import Cache, open_cache
from prefetch.vision.cache.origin import Encoded, EncodedFile, Origin

__all__ = ["Cache", "Encoded", "EncodedFile", "Origin", "open_cache"]
