"""The plan: an image that is not computed yet."""

from typing import Protocol

from prefetch.vision.plan.operation import Operation, Operations, Pixels, Size

Palette = tuple[str, bytes]  # the mode of its colours, and their values


class Source(Protocol):
    """An image file that is known to decode.

    Attributes:
        nbytes, held_bytes: The memory that it takes once it is decoded, and before that.
        is_cached: Whether getting its pixels takes only a moment.
        has_views: Whether several plans will read it, so that it is best decoded whole.
    """

    size: Size
    mode: str
    has_views: bool

    @property
    def nbytes(self) -> int: ...

    @property
    def held_bytes(self) -> int: ...

    @property
    def is_cached(self) -> bool: ...

    def start(self, operations: Operations) -> tuple[Pixels, Operations]:
        """Pixels, and the operations that turn them into the result of `operations`.

        The pixels need be valid only where those operations read them.
        """
        ...


class Plan:
    """A source, or an operation on another plan. The plans of one source form a tree.

    Any thread may run a plan. A race repeats some work, and gives the same pixels.

    Attributes:
        source: The root's.
        step: The parent and the operation. None for a root.
        size, mode: Those of the result.
        palette: For mode "P", the one that Pillow would keep with the pixels.
        is_view: Whether it is free to compute, given the source's pixels.
        is_wanted: Whether its pixels, or a descendant's, have been asked for.
        is_shared: Whether they have been asked for twice, so that they are worth keeping.
    """

    is_view = True
    is_wanted = is_shared = False
    step: "tuple[Plan, Operation] | None" = None

    def __init__(
        self, source: Source | Pixels, size: Size, mode: str, palette: Palette | None = None
    ) -> None:
        self.source, self.size, self.mode, self.palette = source, size, mode, palette

    @classmethod
    def of(cls, pixels: Pixels) -> "Plan":
        """The plan of an RGB or gray image."""
        channels, height, width = pixels.shape
        return cls(pixels, (width, height), "RGB" if channels == 3 else "L")

    @property
    def is_small(self) -> bool:
        """Whether its pixels take much less memory than its source."""
        return self.source.nbytes > 2 * self.size[0] * self.size[1] * len(self.mode)

    def then(self, operation: Operation) -> "Plan":
        child = object.__new__(Plan)
        child.source, child.step = self.source, (self, operation)
        child.size, child.mode = operation.size_after(self.size), operation.mode or self.mode
        child.is_view, child.palette = self.is_view and operation.is_view, self.palette
        return child

    def want(self) -> None:
        """Note that its pixels will be needed, and mark where it joins a branch that is too."""
        plan = self
        while not plan.is_wanted:
            plan.is_wanted = True
            if (step := plan.step) is None:
                return
            plan = step[0]
        plan.is_shared = True

    def settle(self, pixels: Pixels) -> None:
        """Become a root with these pixels, which frees the source."""
        self.source, self.is_view = pixels, True
        self.step = None  # last, as another thread reads the source once it has seen this
