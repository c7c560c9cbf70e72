"""Everything between an image file or array and its uint8 pixels.

`PIL.Image.open` returns a `LazyImage`, which records crops, flips and resizes as a `View`. Asking
for its pixels then decodes and resizes no more than they need.
"""

from prefetch.vision.images import array_readers, draws, pillow, transforms
from prefetch.vision.images.lazy_image import pixels_of

ROUTES = (*pillow.ROUTES, *transforms.ROUTES, *draws.ROUTES, *array_readers.ROUTES)

__all__ = ["ROUTES", "pixels_of"]
