"""Moves the last steps of a torchvision transform out of the workers and onto the device."""

from prefetch.offload.wrap import normalize_on_device

__all__ = ["normalize_on_device"]
