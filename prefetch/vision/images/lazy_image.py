"""A Pillow image that records geometry, and computes its pixels on any other use.

All of Pillow reaches an image's pixels through the attribute `_im`. A lazy image lacks it, so
`__getattr__` sees the first such use, and computes it. From then on Pillow's own methods run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from prefetch.vision.images.resized import Resized
from prefetch.vision.images.views import TRANSPOSITIONS, Padded, View
from prefetch.vision.session import current

_FILTERS = frozenset(Image.Resampling)


def pixels_of(image: Image.Image, *, prefer_planes: bool = False) -> np.ndarray:
    """An image's HWC or HW array, with any strides. It may be shared: never write to it.

    With `prefer_planes`, a result that the cache keeps lies channel by channel, so that the
    reordering for a CHW tensor is done once and not in every epoch.
    """
    if (view := view_of(image)) is None:
        return np.asarray(image)
    if prefer_planes and isinstance(view.source, Resized):
        view.source.prefers_planes = True
    pixels = view.pixels()
    state = vars(image)
    state["_view"], state["_is_loaded"] = View.of(pixels), True
    return pixels


def view_of(image: object) -> View | None:
    """None, unless this is a lazy image that has not been computed yet."""
    return image._pending() if isinstance(image, LazyImage) else None


class LazyImage(Image.Image):
    """An RGB or gray image. Deriving another from it shares its pixels, which never change."""

    palette: Any = None
    _exif = None
    _readonly = 0
    _is_loaded = False  # whether Pillow would have decoded the file by now, and so ignore `draft`

    def __init__(self, view: View, mode: str, read_info: Callable[[], dict] = dict) -> None:
        self._view: View | None = view
        self._mode, self._size, self._read_info = mode, view.size, read_info

    def __getattr__(self, name: str) -> Any:
        if name == "info":  # may take parsing the file
            self.info = self._read_info()
        elif name == "_im":
            self._compute()
        else:
            raise AttributeError(f"'Image' object has no attribute {name!r}")
        return vars(self)[name]

    def _compute(self) -> None:
        """The class stays, as another thread may be in one of its methods, or get here first."""
        vars(self).setdefault("_im", Image.frombytes(self._mode, self._size, self._bytes()).im)
        self._view, self._is_loaded = None, True

    def _bytes(self) -> Any:
        return np.ascontiguousarray(pixels_of(self)).data

    def _turn_into(self, image: Image.Image) -> None:
        """Take the class and state of `image`, but keep what has been set on this one."""
        state = vars(image) | vars(self)
        for name in ("_view", "_read_info", "_file", "_is_loaded"):
            state.pop(name, None)
        self.__dict__ = state
        self.__class__ = type(image)  # type: ignore[assignment]

    def _derive(self, view: View, mode: str | None = None) -> "LazyImage":
        derived = LazyImage(view, mode or self._mode, self._read_info)
        if "info" in vars(self):
            derived.info = self.info.copy()
        return derived

    def _pending(self) -> View | None:
        # `close` and the setter of `im` replace the pixels without reading them.
        return None if "_im" in vars(self) else self._view

    def load(self) -> Any:
        if self._pending() is None or self.palette is not None:  # `putpalette` ends in this call
            return Image.Image.load(self)
        return _PixelAccess(self)

    def copy(self) -> Image.Image:
        view = self._pending()
        return Image.Image.copy(self) if view is None else self._derive(view)

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if (view := self._pending()) is not None and not args and not kwargs:
            if mode is None or mode == self._mode:
                return self._derive(view)
            if mode == "RGB" and "transparency" not in vars(self).get("info", ()):
                return self._derive(view._replace(gray_to_rgb=True), mode)
        return Image.Image.convert(self, mode, *args, **kwargs)

    def crop(self, box: Any = None) -> Image.Image:
        if (view := self._pending()) is not None and box is not None:
            left, top, right, bottom = map(int, map(round, box))
            if 0 <= left < right <= self._size[0] and 0 <= top < bottom <= self._size[1]:
                return self._derive(view.crop((left, top, right, bottom)))
            if left < right and top < bottom and is_within_limit(right - left, bottom - top):
                return self._derive(View(Padded(view, self._mode, 0), (left, top, right, bottom)))
        return Image.Image.crop(self, box)

    def transpose(self, method: Any) -> Image.Image:
        if (view := self._pending()) is not None and method in TRANSPOSITIONS:
            return self._derive(view.transpose(method))
        return Image.Image.transpose(self, method)

    def resize(
        self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
    ) -> Image.Image:
        view, session = self._pending(), current()
        if (
            view is None
            or session is None
            or not is_plain_resize(size, resample, box, reducing_gap)
        ):
            return Image.Image.resize(self, size, resample, box, reducing_gap)
        size = int(size[0]), int(size[1])
        if size == self._size:
            return self._derive(view)
        resample = Image.Resampling.BICUBIC if resample is None else resample
        resized = Resized(view, self._mode, size, int(resample), session.fidelity)
        return self._derive(View(resized, (0, 0, size[0], size[1])))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._pending() is None:
            return super().__array_interface__
        pixels = pixels_of(self)
        data = np.ascontiguousarray(pixels).tobytes()
        return {"version": 3, "shape": pixels.shape, "typestr": "|u1", "data": data}

    def _make_ordinary(self) -> None:
        image = Image.Image()
        image._im, image.info = self._im, self.info
        self._turn_into(image)

    def __eq__(self, other: object) -> bool:
        for image in (self, other):  # Pillow compares the classes, too
            if isinstance(image, LazyImage):
                image._make_ordinary()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._make_ordinary()
        return self.__reduce_ex__(protocol)


class _PixelAccess:
    """What `load` returns. Most callers drop it, so it computes the image only when it is used."""

    _access: Any

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getattr__(self, name: str) -> Any:
        if name != "_access":
            return getattr(self._access, name)
        self._access = Image.Image.load(self._image)
        return self._access

    def __getitem__(self, position: Any) -> Any:
        return self._access[position]

    def __setitem__(self, position: Any, colour: Any) -> None:
        self._access[position] = colour


def is_plain_resize(size: Any, resample: Any, box: Any, reducing_gap: Any) -> bool:
    """Whether Pillow would accept these arguments, and apply one filter to the whole image."""
    return (
        box is None
        and reducing_gap is None
        and (resample is None or (isinstance(resample, int) and resample in _FILTERS))
        and isinstance(size, tuple | list)
        and len(size) == 2
        and all(isinstance(side, int | np.integer) and side > 0 for side in size)
    )


def is_within_limit(width: int, height: int) -> bool:
    return Image.MAX_IMAGE_PIXELS is None or width * height <= Image.MAX_IMAGE_PIXELS
