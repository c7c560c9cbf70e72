"""The lazy image: an object of Pillow's own class that has a plan in place of its pixels.

All of Pillow reaches an image's pixels through the attribute `_im`. A lazy image lacks it, so the
first such use finds `_LazyPixels` on the class, which runs the plan. The image is then ordinary.
"""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from prefetch.vision import kernels
from prefetch.vision.context import current, note_off
from prefetch.vision.plan import Crop, Flip, Operation, Pad, Pixels, Plan, ToRGB, reference, runner
from prefetch.vision.plan.jobs import Jobs, PendingPixels

if TYPE_CHECKING:
    from prefetch.vision.session import Session

MODES = ("RGB", "L")

_MAX_HELD_BYTES = 64 << 20  # of sources, before small images let go of theirs
_LEAST_PIXELS_TO_ADOPT = 4096  # for fewer, the copy out of Pillow costs more than a kernel saves
_CHEAP = frozenset((Crop, Flip, Pad, ToRGB))
_NEW_IMAGE = {name: value for name, value in vars(Image.Image()).items() if name != "_im"}


class ImageRecording:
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
                _forget(image)  # one that was closed, or never loaded, still holds its source
        self.history.end_batch()
        if not overlaps:
            self.history.save_unconfirmed()


def plan_of(image: Any, *, may_load: bool = True) -> Plan | None:
    """The plan of a lazy image. A file that is not loaded yet is loaded, which may make it lazy.

    Loading may raise, so pass `may_load=False` where the library would not load it at this point.
    """
    if type(image) is not Image.Image:
        if not isinstance(image, Image.Image):
            return None
        if _is_unloaded(image):
            if not may_load:
                return None
            image.load()
    state = image.__dict__
    # Pillow converts and pads an image with a transparent colour in ways of their own.
    return None if "_im" in state or "transparency" in image.info else state.get("_plan")


def plan_for(image: Any, kind: type, *, may_load: bool = True) -> Plan | None:
    """As `plan_of`, but copies an ordinary image into a plan if `kind` has a kernel."""
    plan = plan_of(image, may_load=may_load)
    if plan is not None or not isinstance(image, Image.Image) or image.mode not in MODES:
        return plan
    if image.width * image.height < _LEAST_PIXELS_TO_ADOPT or "transparency" in image.info:
        return None
    if _is_unloaded(image):
        return None
    if isinstance(obstacle := kernels.find(kind), str):
        note_off("kernels", obstacle)
        return None
    pixels = reference.to_pixels(image)
    current().images.add_source(pixels.nbytes)
    return Plan.of(pixels)


def _is_unloaded(image: Any) -> bool:
    return bool(getattr(image, "tile", None)) or vars(image).get("_im", image) is None


def derive(
    image: Image.Image, plan: Plan, *operations: Operation, keeps_info: bool = True
) -> Image.Image:
    """The lazy result of `operations` on `image`, whose plan is `plan`."""
    plan = _shared(image, plan)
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
    pixels = runner.run(plan)
    state = vars(image)
    state["_plan"], state["_used"] = Plan.of(pixels), None  # which frees the source
    return pixels


def later_pixels_of(image: Image.Image) -> Pixels | PendingPixels:
    """As `pixels_of`, but a plan that takes time is only queued."""
    plan = plan_of(image)
    if plan is None or (type(plan.source) is np.ndarray and _is_cheap(plan)):
        return pixels_of(image)
    return current().images.jobs.add(_shared(image, plan))


def _is_cheap(plan: Plan) -> bool:
    return _CHEAP.issuperset(map(type, plan.operations))


def _shared(image: Image.Image, plan: Plan) -> Plan:
    """The plan to build on. An image that is used twice is computed, so no work is repeated."""
    if plan.operations and "_im" not in (state := image.__dict__):
        if state.get("_used") is plan and not _is_cheap(plan):
            return Plan.of(pixels_of(image))
        state["_used"] = plan
    return plan


def _forget(image: Any) -> None:
    """Drop what made an image lazy, which frees its source."""
    for name in ("_plan", "_used", "_enhances"):
        vars(image).pop(name, None)


class _LazyPixels:
    """Computes `_im` for an image that lacks it. Other images never get here."""

    def __get__(self, image: Image.Image | None, cls: type | None = None) -> Any:
        state = {} if image is None else vars(image)
        if (plan := state.get("_plan")) is not None:
            # Another thread may get here too, and the first one's pixels may be edited by now.
            state.setdefault("_im", reference.to_image(runner.run(plan)).im)
            _forget(image)
        if "_im" not in state:
            raise AttributeError("_im")
        return state["_im"]


Image.Image._im = _LazyPixels()  # type: ignore[assignment]
