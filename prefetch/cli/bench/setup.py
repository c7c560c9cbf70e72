"""What a row gives the contest."""

import math
from collections.abc import Callable
from typing import NamedTuple

from prefetch.cli.bench.by_hand import ByHand
from prefetch.cli.data.sources import Batches
from prefetch.cli.machine import Document


class Setup(NamedTuple):
    """One way to run a row.

    Attributes:
        start: Gives endless batches with the work done. It may take DataLoader settings.
        limit: How many batches after each start may be timed.
        details: More fields for the row's JSON, asked for after the last round.
    """

    description: str
    start: Callable[..., Batches]
    limit: float = math.inf
    details: Callable[[], Document] = dict


class Unavailable(Exception):
    """Why a row cannot do this work here."""


Row = Callable[[ByHand], list[Setup]]
