"""The operations that mix a pixel with its neighbours."""

from dataclasses import dataclass

from PIL import ImageEnhance, ImageFilter
from PIL.Image import Image

from prefetch.vision.plan.operation import Operation


@dataclass(slots=True)
class Sharpness(Operation):
    factor: float

    name = "sharpness"

    def reference(self, image: Image) -> Image:
        return ImageEnhance.Sharpness(image).enhance(self.factor)


@dataclass(slots=True)
class GaussianBlur(Operation):
    """Pillow's Gaussian blur, which is three box blurs."""

    radius: tuple[float, float]  # x, y

    name = "blur"

    def reference(self, image: Image) -> Image:
        return image.filter(ImageFilter.GaussianBlur(self.radius))


@dataclass(slots=True)
class BoxBlur(Operation):
    radius: tuple[float, float]  # x, y

    name = "blur"

    def reference(self, image: Image) -> Image:
        return image.filter(ImageFilter.BoxBlur(self.radius))


@dataclass(slots=True)
class TorchBlur(Operation):
    """Torchvision's Gaussian blur. Its kernel is within 1 level, so "exact" never records it."""

    kernel_size: tuple[int, int]  # x, y. Each is odd, and half of it is less than the image's side
    sigma: tuple[float, float]

    name = "blur"

    def reference(self, image: Image) -> Image:
        from torchvision.transforms.functional import gaussian_blur

        return gaussian_blur(image, list(self.kernel_size), list(self.sigma))
