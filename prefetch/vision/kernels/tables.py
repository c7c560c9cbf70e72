"""Tables of 256 bytes: making them from a plane's values, and looking the values up in them."""

from typing import Any

import numpy as np

from prefetch.compiled.loops import helper, inline
from prefetch.compiled.vectors import FAST_TABLES, load, permute, store, where

COUNTERS = 4  # Neighbours often have one value. With one histogram, each would wait for the last.


@helper
def look_up(values: Any, table: Any, result: Any) -> None:
    if FAST_TABLES and len(values) >= 64:
        first, second = load(table, 0, 64), load(table, 64, 64)
        third, fourth = load(table, 128, 64), load(table, 192, 64)
        for start in range(0, len(values), 64):
            at = min(start, len(values) - 64)
            indices = load(values, at, 64)
            lower, upper = permute(first, second, indices), permute(third, fourth, indices)
            store(result, at, where(indices < 128, lower, upper))
    else:
        for at in range(len(values)):
            result[at] = table[values[at]]


@inline
def fill_identity(table: Any) -> None:
    for value in range(256):
        table[value] = value


@helper
def fill_autocontrast(values: Any, table: Any) -> None:
    """Stretch the range of the values to 0..255."""
    low = high = values[0]
    for at in range(len(values)):
        low, high = min(low, values[at]), max(high, values[at])
    if low == high:
        return fill_identity(table)
    scale = 255 / (float(high) - float(low))
    for value in range(256):
        table[value] = min(max(int(value * scale - low * scale), 0), 255)


@helper
def fill_equalize(values: Any, counts: Any, table: Any) -> None:
    """Give each level an equal share of the values. `counts` is zeros, `COUNTERS` by 256."""
    groups = len(values) // COUNTERS
    for group in range(groups):
        for counter in range(COUNTERS):
            counts[counter, values[np.uint64(group * COUNTERS + counter)]] += 1
    for at in range(groups * COUNTERS, len(values)):
        counts[0, values[at]] += 1
    brightest = 0  # how many have the highest value, which take no share
    for value in range(256):
        for counter in range(1, COUNTERS):
            counts[0, value] += counts[counter, value]
        brightest = counts[0, value] or brightest
    share = (len(values) - brightest) // 255
    if share == 0:
        return fill_identity(table)
    below = share // 2
    for value in range(256):
        table[value] = min(below // share, 255)
        below += counts[0, value]
