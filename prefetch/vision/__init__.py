"""Speeds up image pipelines by meeting readers and transforms where they are called."""

from prefetch.vision.api import enable, loader_options, normalize_on_device, optimize
from prefetch.vision.prospects import could_help

__all__ = ["could_help", "enable", "loader_options", "normalize_on_device", "optimize"]
