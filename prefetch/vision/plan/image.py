"""The lazy image: an object of Pillow's own class that has a plan in place of its pixels.

All of Pillow reaches an image's pixels through the attribute `_im`. A lazy image lacks it, so the
first such use finds `LazyPixels` on the class, which runs the plan. The image is then ordinary.
"""

import math
import sys
import weakref
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from prefetch.vision import kernels
from prefetch.vision.context import current, note_off
from prefetch.vision.plan import Operation, Pixels, Plan, reference, runner
from prefetch.vision.plan.jobs import Jobs, PendingPixels

if TYPE_CHECKING:
    from prefetch.vision.session import Session

MODES = ("RGB", "L")

_MAX_HELD_BYTES = 64 << 20  # of sources, before small images let go of theirs
_LEAST_PIXELS_TO_ADOPT = 4096  # for fewer, the copy out of Pillow costs more than a kernel saves
_NEW_IMAGE = {name: value for name, value in vars(Image.Image()).items() if name != "_im"}


class LazyImages:
    """A session's lazy images."""

    def __init__(self, session: "Session") -> None:
        self.history, self.jobs = session.files, Jobs(session)
        self.images: list[weakref.ref[Image.Image]] = []
        self._held_bytes = 0

    def add_source(self, nbytes: int) -> None:
        """Count a new source's bytes. Past a limit, compute small images to free their sources."""
        self._held_bytes += nbytes
        if self._held_bytes > _MAX_HELD_BYTES:
            self._held_bytes = nbytes
            self.images = [image for image in self.images if image() is not None]
            for image in filter(None, [image() for image in self.images]):
                plan = None if "_im" in vars(image) else vars(image)["_plan"]
                if plan and plan.source.nbytes > 2 * plan.size[0] * plan.size[1] * len(plan.mode):
                    pixels_of(image)

    def end_batch(self) -> None:
        """Compute the lazy images that are still alive, in the dataset or in the batch."""
        overlaps = current().overlaps and not self.history.has_unconfirmed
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
        self.history.end_batch()
        if not overlaps:
            self.history.save_unconfirmed()


def plan_of(image: Any, *, may_load: bool = True) -> Plan | None:
    """The plan of a lazy image. A file that is not loaded yet is loaded, which may make it lazy.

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
    # Pillow converts and pads an image with a transparent colour in ways of their own.
    return None if "_im" in state or "transparency" in image.info else state.get("_plan")


def plan_for(
    image: Any, kind: type, *, may_load: bool = True, pixels_read: float = math.inf
) -> Plan | None:
    """As `plan_of`, but copies an ordinary image into a plan if `kind` has a kernel.

    `pixels_read` is about how many the operation reads. No whole image is copied for a patch.
    """
    plan = plan_of(image, may_load=may_load)
    if plan is None and not (_is_pillows(image.__class__) and image.mode in MODES):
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
    return lazy_image(plan, image.info.copy() if keeps_info else {})


def lazy_image(plan: Plan, info: dict[Any, Any]) -> Image.Image:
    image = object.__new__(Image.Image)
    image.__dict__ = state = _NEW_IMAGE.copy()
    state["_mode"], state["_size"], state["info"], state["_plan"] = plan.mode, plan.size, info, plan
    current().images.images.append(weakref.ref(image))
    return image


def make_lazy(image: Image.Image, plan: Plan) -> None:
    """Give a file that is not loaded yet a plan in place of its pixels."""
    current().images.add_source(plan.source.nbytes)
    vars(image)["_plan"] = plan
    del image._im
    current().images.images.append(weakref.ref(image))


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of an image with 8 bits a channel, which never change. Do not write to them."""
    if (plan := plan_of(image)) is None:
        return reference.to_pixels(image)
    plan.want()
    pixels = runner.run(plan)
    vars(image)["_plan"] = Plan.of(pixels)  # which frees the source
    return pixels


def later_pixels_of(image: Image.Image) -> Pixels | PendingPixels:
    """As `pixels_of`, but a plan that takes time is only queued."""
    plan = plan_of(image)
    if plan is None or (type(plan.source) is np.ndarray and plan.is_view):
        return pixels_of(image)
    return current().images.jobs.add(plan)


def _forget(image: Any) -> None:
    """Drop what made an image lazy, which frees its source."""
    for name in ("_plan", "_access", "_enhances"):
        vars(image).pop(name, None)


def _core_of(plan: Plan) -> Any:
    """The plan's pixels in Pillow's own memory."""
    plan.want()
    return reference.to_image(runner.run(plan)).im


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
