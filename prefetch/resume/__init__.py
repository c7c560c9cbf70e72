"""Saving a loader's position, and restoring it."""
