"""What every row's first batches must be, computed in float64 from the source's own."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.tree import Tree
from prefetch.cli.measure.workload import KEPT_BATCHES, Workload, normalized_in_float64


class WrongOutput(Exception):
    pass


class Reference:
    def __init__(self, work: Workload) -> None:
        self._work = work
        self._batches = [self._expect(batch) for batch in work.first_batches]
        # Where the source does not repeat itself, only the form of a batch can be checked.
        self.has_values = not work.source.is_users or work.source.repeats(
            work.first_batches, KEPT_BATCHES
        )

    def check(self, batches: Iterator[Any]) -> None:
        # Copied after each step and compared at the end, as a wait in between would hide a race.
        seen = []
        for batch in islice(batches, len(self._batches)):
            # On the CPU there is no stream to race with, and dropout would shift the crops' RNG.
            if self._work.device.type != "cpu":
                self._work.step(batch)
            tree = Tree(batch)
            seen.append(([leaf.clone() for leaf in tree.leaves], self._images(tree)))
        for number, ((leaves, images), wanted) in enumerate(zip(seen, self._batches, strict=True)):
            if problem := self._problem(leaves, images, wanted):
                raise WrongOutput(f"batch {number} {problem}")

    def _images(self, tree: Tree) -> list[int]:
        return self._work.locate_images(tree) if self._work.normalizes else []

    def _expect(self, batch: Any) -> list[Tensor]:
        tree = Tree(batch)
        leaves = list(tree.leaves)
        for position in self._images(tree):
            leaves[position] = normalized_in_float64(leaves[position]).to(self._work.dtype)
        return leaves

    def _problem(self, leaves: list[Tensor], images: list[int], wanted: list[Tensor]) -> str | None:
        work = self._work
        if any(leaf.device != work.device for leaf in leaves):
            return f"is not all on {work.device}"
        for image in (leaves[position] for position in images):
            if image.dtype != work.dtype or not image.is_contiguous(memory_format=work.layout):
                return f"has images that are not {work.dtype} in {work.layout}"
        if not self.has_values:
            return None
        if len(leaves) != len(wanted):
            return f"has {len(leaves)} tensors, not {len(wanted)}"
        for position, (leaf, expected) in enumerate(zip(leaves, wanted, strict=True)):
            # Room for a rival that rounds its constants and each of its passes.
            tolerance = 8 * torch.finfo(work.dtype).eps + 2e-6 if position in images else 0.0
            if not _is_equal(leaf, expected.to(work.device), tolerance):
                return f"differs from the source's in tensor {position}"
        return None


def _is_equal(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    try:
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True
