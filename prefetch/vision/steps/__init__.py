"""The table of known entry points. Adding a library is adding rows."""

from functools import cache

from prefetch.vision.record.patching import Route


@cache
def routes(*, strict: bool = False) -> tuple[Route, ...]:
    """With `strict`, only those that move the normalization."""
    from prefetch.vision import images  # imports Pillow
    from prefetch.vision.steps import albumentations, compose, torchvision
    from prefetch.vision.tensors import collation

    normalizing = (*collation.ROUTES, *compose.ROUTES, *torchvision.ROUTES, *albumentations.ROUTES)
    return normalizing if strict else (*normalizing, *images.ROUTES)
