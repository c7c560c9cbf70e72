"""Sizes in bytes, from and to a text such as "40GB"."""

import math
import re
from numbers import Real

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """`cache_size` in bytes. GB is 10**9 bytes, and GiB is 2**30."""
    advice = f"cache_size must be a number of bytes or a text such as '40GB', got {size!r}"
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(advice)
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if binary else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(advice)
    if not 1 <= float(size) < math.inf:
        raise ValueError(advice)
    return min(round(float(size)), 2**62)


def format_size(size: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 1000**power:
            return f"{size / 1000**power:.1f} {unit}"
    return f"{size:.0f} B"
