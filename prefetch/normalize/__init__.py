"""Cast, scale, shift and change the layout of images in one pass."""

from prefetch.normalize.normalize import Normalize

__all__ = ["Normalize"]
