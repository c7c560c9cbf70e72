"""Runs the user's code with lazy images and tensors, which note what it asks for."""

from functools import cache

from prefetch.vision.patching import Route


@cache
def routes(*, strict: bool = False) -> tuple[Route, ...]:
    """The functions to patch. With `strict`, only those that move the normalization."""
    from prefetch.vision.floats import collate  # imports Pillow
    from prefetch.vision.patches import (
        albumentations,
        arrays,
        compose,
        files,
        floats,
        pillow,
        torchvision,
        transformers,
        uint8,
    )

    normalizing = (collate, compose, floats, albumentations, transformers)
    modules = normalizing if strict else (*normalizing, files, arrays, pillow, torchvision, uint8)
    return tuple(route for module in modules for route in module.ROUTES)
