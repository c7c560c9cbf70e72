"""The lazy image: an object of Pillow's own class that has a plan in place of its pixels.

All of Pillow reaches an image's pixels through the attribute `_im`. A lazy image lacks it, so the
first such use finds `LazyPixels` on the class, which runs the plan. The image is then ordinary.
"""

import math
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from PIL.ImagePalette import ImagePalette

from prefetch.vision import kernels
from prefetch.vision.context import current, note_off, unpatched
from prefetch.vision.plan import Crop, Operation, Pad, Pixels, Plan, reference, runner
from prefetch.vision.plan.jobs import Jobs, PendingPixels
from prefetch.vision.plan.operation import PLAIN_MODES
from prefetch.vision.plan.tree import Palette

if TYPE_CHECKING:
    from prefetch.vision.session import Session

_MAX_HELD_BYTES = 64 << 20  # of sources, before small images let go of theirs
_LEAST_PIXELS_TO_ADOPT = 4096  # for fewer, the copy out of Pillow costs more than a kernel saves
_NEW_IMAGE = {name: value for name, value in vars(Image.Image()).items() if name != "_im"}


class LazyImages:
    """A session's lazy images."""

    def __init__(self, session: "Session") -> None:
        self._files, self._tensors, self.jobs = session.files, session.tensors, Jobs(session)
        self.images: list[weakref.ref[Image.Image]] = []
        self._held_bytes = 0

    def add_source(self, nbytes: int) -> None:
        """Count a new source's bytes. Past a limit, compute small images to free their sources."""
        self._held_bytes += nbytes
        if self._held_bytes > _MAX_HELD_BYTES:
            self._held_bytes = nbytes
            self._tensors.compute_pixels(only_small=True)
            self.images = [image for image in self.images if image() is not None]
            for image in filter(None, [image() for image in self.images]):
                plan = None if "_im" in vars(image) else vars(image)["_plan"]
                if plan and plan.is_small:
                    pixels_of(image)

    def end_batch(self) -> None:
        """Compute the lazy images that are still alive, in the dataset or in the batch."""
        overlaps = current().overlaps and not self._files.has_unconfirmed
        if overlaps:
            self.jobs.start()
        else:
            self.jobs.finish()
        images, self.images, self._held_bytes = self.images, [], 0
        for reference_to in images:
            if (image := reference_to()) is not None:
                _ = image._im
                if (access := access_of(image)) is not None:
                    access.resolve()
                _forget(image)  # one that was closed, or never loaded, still holds its source
        self._files.end_batch()
        if not overlaps:
            self._files.save_unconfirmed()


def plan_of(image: Any, kind: type[Operation] = Operation, *, may_load: bool = True) -> Plan | None:
    """The plan of a lazy image, if an operation of this `kind` may be recorded for it.

    A file that is not loaded yet is loaded, which may make it lazy.
    Loading may raise, so pass `may_load=False` where the library would not load it at this point.
    """
    if type(image) is not Image.Image:
        if not _is_pillows(image.__class__):
            return None
        if _is_unloaded(image):
            if not may_load:
                return None
            image.load()
    state = image.__dict__
    if "_im" in state or (plan := state.get("_plan")) is None or plan.mode not in kind.input_modes:
        return None
    if "transparency" in image.info and not kind.takes_transparency:
        return None
    return None if image.palette and image.palette.dirty else plan  # Pillow must apply an edit.


def plan_for(
    image: Any, kind: type[Operation], *, may_load: bool = True, pixels_read: float = math.inf
) -> Plan | None:
    """As `plan_of`, but copies an ordinary image into a plan if `kind` has a kernel.

    `pixels_read` is about how many the operation reads. No whole image is copied for a patch.
    """
    plan = plan_of(image, kind, may_load=may_load)
    if plan is None and not (_is_pillows(image.__class__) and image.mode in PLAIN_MODES):
        return None
    width, height = image.size if plan is None else plan.size
    is_patch = 2 * pixels_read < width * height
    if plan is not None and not is_patch:
        return plan
    if plan is None and (is_patch or not _can_adopt(image)):
        return None
    if isinstance(obstacle := kernels.find(kind), str):  # The reference would copy it too.
        note_off("kernels", obstacle)
        return None
    if plan is None:
        plan = Plan.of(reference.to_pixels(image))
        current().images.add_source(plan.source.nbytes)
    return plan


@lru_cache(maxsize=256)
def _is_pillows(kind: type) -> bool:
    """Whether it is one of Pillow's own classes. A subclass may override what a shortcut skips."""
    home = vars(sys.modules.get(kind.__module__, sys))
    is_own = home.get("__package__") == "PIL" and home.get(kind.__name__) is kind
    return is_own and issubclass(kind, Image.Image)


def _can_adopt(image: Image.Image) -> bool:
    is_large = image.width * image.height >= _LEAST_PIXELS_TO_ADOPT
    return is_large and "transparency" not in image.info and not _is_unloaded(image)


def _is_unloaded(image: Any) -> bool:
    return bool(getattr(image, "tile", None)) or vars(image).get("_im", image) is None


def derive_image(
    image: Image.Image, plan: Plan, *operations: Operation, keeps_info: bool = True
) -> Image.Image:
    """The lazy result of `operations` on `image`, whose plan is `plan`."""
    for operation in operations:
        plan = plan.then(operation)
    result = lazy_image(plan, image.info.copy() if keeps_info else {})
    if plan.palette is not None:
        result.palette = image.palette.copy() if image.palette else ImagePalette()
    return result


def derive_padded(
    image: Image.Image, plan: Plan, step: Pad, pad: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    """As `derive_image`, for the library's call `pad`, which makes a new image and drops `info`.

    Libraries and their releases differ in what they keep of a palette and of a transparent colour,
    so those are taken from what the call makes of one pixel.
    """
    if plan.palette is None and "transparency" not in image.info:
        return derive_image(image, plan, step, keeps_info=False)
    with unpatched():
        pixel = _image_of(np.zeros((len(plan.mode), 1, 1), np.uint8), plan)
        pixel.palette, pixel.info = image.palette, image.info
        padded, plan = pad(pixel), plan.then(step)
        plan.palette = _palette_of(padded)
    return derive_image(padded, plan)


def lazy_image(plan: Plan, info: dict[Any, Any]) -> Image.Image:
    image = object.__new__(Image.Image)
    image.__dict__ = state = _NEW_IMAGE.copy()
    state["_mode"], state["_size"], state["info"], state["_plan"] = plan.mode, plan.size, info, plan
    current().images.images.append(weakref.ref(image))
    return image


def make_lazy(image: Image.Image, plan: Plan) -> None:
    """Give a file that is not loaded yet a plan in place of its pixels."""
    if plan.mode == "P":
        with unpatched():
            pixel = Image.new("P", (1, 1))
            pixel.palette, pixel.info = image.palette, image.info
            plan.palette = _palette_of(pixel)
    current().images.add_source(plan.source.nbytes)
    vars(image)["_plan"] = plan
    del image._im
    current().images.images.append(weakref.ref(image))


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of an image with 8 bits a channel, which never change. Do not write to them."""
    if (plan := plan_of(image, Crop)) is None:
        return reference.to_pixels(image)
    plan.want()
    pixels = runner.run(plan)
    vars(image)["_plan"] = Plan(pixels, plan.size, plan.mode, plan.palette)  # It frees the source.
    return pixels


def later_pixels_of(image: Image.Image) -> Pixels | PendingPixels:
    """As `pixels_of`, but a plan that takes time is only queued."""
    if (plan := plan_of(image, Crop)) is None:
        return reference.to_pixels(image)
    if type(plan.source) is np.ndarray and plan.is_view:
        return pixels_of(image)
    return current().images.jobs.add(plan)


def _forget(image: Any) -> None:
    """Drop what made an image lazy, which frees its source."""
    for name in ("_plan", "_access", "_enhances"):
        vars(image).pop(name, None)


def _core_of(plan: Plan) -> Any:
    """The plan's pixels in Pillow's own memory."""
    plan.want()
    return _image_of(runner.run(plan), plan).im


def _image_of(pixels: Pixels, plan: Plan) -> Image.Image:
    """An ordinary image with a copy of `pixels`, and with the plan's palette."""
    image = reference.to_image(pixels)
    if plan.palette is not None:
        mode, colours = plan.palette
        with unpatched():
            image.putpalette(colours, mode)
            image.load()
    return image


def _palette_of(image: Image.Image) -> Palette | None:
    """The colours in an ordinary image's memory, once Pillow has put its `palette` there."""
    if image.mode != "P":
        return None
    mode = image.palette.mode if image.palette else "RGB"
    return mode, bytes(image.getpalette(mode) or ())


class PixelAccess:
    """What `load` returns for a lazy image. Most callers drop it, so it computes only when used.

    Like Pillow's own, it keeps these pixels if the image is closed or is given others.
    """

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.real: Any = None
        vars(image)["_access"] = weakref.ref(self)

    def resolve(self) -> Any:
        if self.real is None:
            _ = self._image._im  # which sets `real`, if the image is still lazy
        if self.real is None:
            self.real = _core_of(vars(self._image)["_plan"]).pixel_access(False)
        return self.real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.resolve(), name)

    def __getitem__(self, position: Any) -> Any:
        return (self.real or self.resolve())[position]

    def __setitem__(self, position: Any, colour: Any) -> None:
        (self.real or self.resolve())[position] = colour


def access_of(image: Image.Image) -> PixelAccess | None:
    """What `load` has returned for a lazy image, if that is still alive."""
    return (reference_to := vars(image).get("_access")) and reference_to()


class LazyPixels:
    """Computes `_im` for an image that lacks it. Other images never get here."""

    def __get__(self, image: Image.Image | None, cls: type | None = None) -> Any:
        state = {} if image is None else vars(image)
        if image is not None and (plan := state.get("_plan")) is not None:
            # Another thread may get here too, and the first one's pixels may be edited by now.
            core = state.setdefault("_im", _core_of(plan))
            if (access := access_of(image)) is not None:
                access.real = core.pixel_access(False)
            _forget(image)
        if "_im" not in state:
            raise AttributeError("_im")
        return state["_im"]
