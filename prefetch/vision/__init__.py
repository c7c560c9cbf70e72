"""Speeds up image pipelines by meeting readers and transforms where they are called."""

from prefetch.vision.api import enable, loader_options, normalize_on_device, optimize

__all__ = ["enable", "loader_options", "normalize_on_device", "optimize"]
