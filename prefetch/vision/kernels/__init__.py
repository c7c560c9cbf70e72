"""Faster code for plans' operations and for decoding, with the reference's bits.

`find(kind)` gives the kernel for a class of operation or for a name, or else the reason why that
cannot be used now. An operation's kernel is `kernel(pixels, operation)`. It returns new pixels, or
None if it leaves this input to the reference. `compiled/loops.py` explains how to write one.
"""

from prefetch.compiled.registry import registry
from prefetch.compiled.store import COMPILING
from prefetch.vision.context import unpatched

__all__ = ["COMPILING", "find", "prepare_fork", "wait"]

MODULES = (
    "prefetch.normalize.cpu_kernel",
    "prefetch.vision.kernels.resize",
    "prefetch.vision.kernels.copy",
    "prefetch.vision.kernels.colour",
    "prefetch.vision.kernels.blur",
    "prefetch.vision.kernels.affine",
    "prefetch.vision.formats.png.filters",
    "prefetch.vision.formats.jpeg.kernel",
)

registry.modules += MODULES
registry.isolation = unpatched  # A kernel's files and its probe's images are not the dataset's.
find, wait, prepare_fork = registry.__getitem__, registry.wait, registry.prepare_fork
