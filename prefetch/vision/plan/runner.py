"""Computes a plan's pixels, with a kernel for each operation or else with its reference."""

from operator import itemgetter

import numpy as np
from PIL import Image

from prefetch.vision import kernels
from prefetch.vision.context import active, timed
from prefetch.vision.plan import (
    Box,
    Crop,
    Operation,
    Operations,
    Pixels,
    Plan,
    Point,
    Resize,
    Size,
    Source,
    reference,
)

_LEAST_VALUES_FOR_KERNEL = 4096  # NumPy copies fewer in any layout quickly enough


Steps = list[tuple[Operation, Size]]  # each operation with the size of its input


def run(plan: Plan) -> Pixels:
    """The plan's pixels. They keep no more memory alive than the same image would as floats.

    Call `plan.want()` first. An ancestor that several branches share is then computed once.
    """
    path, root = [], plan
    while (step := root.step) is not None:
        path.append((root, *step))
        root = step[0]
    source, has_views = root.source, root.is_shared
    steps: Steps = []
    for node, parent, operation in reversed(path):
        if type(operation) is Crop:
            _add_crop(steps, operation.box, parent.size)
        elif type(operation) is Point:
            _add_point(steps, operation, parent.size)
        else:
            steps.append((operation, parent.size))
        if node.is_view:
            has_views |= node.is_shared
        elif node.is_shared and node is not plan:
            source, steps = _run_steps(source, steps, has_views), []
            node.settle(source)
        else:
            node.is_shared = True  # If a later branch comes this way, it is the last to compute it.
    pixels = _run_steps(source, steps, has_views)
    if isinstance(pixels.base, np.ndarray) and pixels.base.nbytes > 4 * pixels.nbytes:
        pixels = copy_pixels(pixels, np.empty(pixels.shape, np.uint8))
    if not plan.is_view:
        plan.settle(pixels)
    return pixels


def _add_crop(steps: Steps, box: Box, size: Size) -> None:
    """Add a crop of an image of `size`, as early as gives the same pixels."""
    if box == (0, 0, *size):
        return
    if not steps or (cheaper := steps[-1][0].with_crop(box, size)) is None:
        steps.append((Crop(box), size))
        return
    (earlier, operation), (_, size) = cheaper, steps.pop()
    if earlier is not None:
        _add_crop(steps, earlier, size)
        size = earlier[2] - earlier[0], earlier[3] - earlier[1]
    if operation is not None:
        steps.append((operation, size))


def _add_point(steps: Steps, point: Point, size: Size) -> None:
    """Add a table, or merge it into one that comes just before."""
    if steps and type(last := steps[-1][0]) is Point and len(point.table) == 256:
        steps[-1] = Point(last.table.translate(point.table)), size
    else:
        steps.append((point, size))


def _run_steps(source: Source | Pixels, steps: Steps, has_views: bool) -> Pixels:
    operations = tuple(map(itemgetter(0), steps))
    if not isinstance(source, np.ndarray):
        source.has_views |= has_views
        source, operations = source.start(operations)
    return apply(source, operations) if operations else source


def apply(pixels: Pixels, operations: Operations) -> Pixels:
    image: Pixels | Image.Image = pixels  # Pillow's, for as long as the reference does the work
    is_timed = active.report.stopwatch is not None
    for operation in operations:
        if operation.move is not None and isinstance(image, np.ndarray):
            image = operation.move(image)
        elif is_timed:
            with timed(operation.name):
                image = _compute(image, operation)
        else:
            image = _compute(image, operation)
    return image if isinstance(image, np.ndarray) else reference.to_pixels(image)


def _compute(image: Pixels | Image.Image, operation: Operation) -> Pixels | Image.Image:
    if operation.move is None:
        kernel, result = kernels.find(type(operation)), None
        if not isinstance(kernel, str):
            pixels = image if isinstance(image, np.ndarray) else reference.to_pixels(image)
            result, kernel = kernel(pixels, operation), "its arguments are unusual"
        outcome = (False, kernel) if result is None else (True, "")
        for path in ("kernels", "resize") if type(operation) is Resize else ("kernels",):
            active.report.paths[path, *outcome] += 1
        if result is not None:
            return result
    return reference.apply(
        operation, reference.to_image(image) if isinstance(image, np.ndarray) else image
    )


def interleaved(pixels: Pixels) -> np.ndarray:
    """The pixels as a contiguous array of shape (height, width, channels). It may be shared."""
    rows = pixels.transpose(1, 2, 0)
    return rows if rows.flags.c_contiguous else interleaved_copy(pixels).transpose(1, 2, 0)


def interleaved_copy(pixels: Pixels) -> Pixels:
    """A copy of the same shape, whose channels are neighbours in memory."""
    channels, height, width = pixels.shape
    return copy_pixels(pixels, np.empty((height, width, channels), np.uint8).transpose(2, 0, 1))


def copy_pixels(source: Pixels, target: Pixels) -> Pixels:
    """Fill `target`, and return it. NumPy is slow to mirror rows, and to reorder channels."""
    is_reordered = source.size >= _LEAST_VALUES_FOR_KERNEL and (
        source.strides[2] != target.strides[2] or target.strides[0] < 0
    )
    if is_reordered and not isinstance(kernel := kernels.find("copy"), str):
        kernel(source, target)
    elif is_reordered:
        for channel, plane in enumerate(source):
            target[channel] = plane
    else:
        target[...] = source
    return target
