"""The options of `optimize`, `enable` and `prefetch run`. Importing this imports no torch."""

import numbers
import os
from dataclasses import dataclass
from typing import Literal, get_args

from prefetch.sizes import parse_size

Fidelity = Literal["exact", "close", "draft"]
AUTO = "auto"  # as the device of `enable`
RUN_VARIABLE = "PREFETCH_RUN"  # carries the options of `prefetch run` to the script, as JSON


@dataclass
class Options:
    """What `optimize` and `enable` have in common, checked."""

    fidelity: Fidelity = "exact"
    cache: bool | str | os.PathLike[str] = False
    cache_size: int | str | None = None
    threads: int | None = None
    skip_unreadable: int = 0

    def __post_init__(self) -> None:
        if self.fidelity not in get_args(Fidelity):
            raise ValueError(
                f"fidelity must be 'exact', 'close' or 'draft', not {self.fidelity!r}."
            )
        if self.threads is not None:
            self.threads = _whole_number("threads", self.threads, least=1)
        self.skip_unreadable = _whole_number("skip_unreadable", self.skip_unreadable, least=0)
        if self.cache_size is not None:
            parse_size(self.cache_size)
            if self.cache is False or self.cache is None:
                raise ValueError(
                    f"cache_size={self.cache_size!r} has no effect without a cache. Pass "
                    "cache=True or a folder too, or leave it out."
                )
        if isinstance(self.cache, str | os.PathLike) and os.fspath(self.cache):
            # The cache may be opened later, in another working directory.
            self.cache = os.path.abspath(os.path.expanduser(self.cache))

    def __str__(self) -> str:
        """Those that differ from their defaults, as in a call."""
        given = [item for item in vars(self).items() if item[1] != getattr(Options, item[0])]
        return ", ".join(f"{name}={value!r}" for name, value in given)


def _whole_number(name: str, value: object, least: int) -> int:
    advice = f"{name} must be a whole number from {least} up, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(advice)
    if int(value) < least:
        raise ValueError(advice)
    return int(value)
