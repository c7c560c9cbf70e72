"""The text of `print(loader.stats)`."""

import textwrap
from collections.abc import Mapping

from prefetch.stats.advice import advise
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.figures import Figures

WIDTH = 80
_INDENT = 18
_FILES_SHOWN = 3
_MOST_GAIN = 20  # A loop beyond it is all but empty, and its steps' times are noise.
_LEAST_SHARE = 0.03  # of a sample's time, for a stage to be listed


def verdict(figures: Figures) -> str:
    if figures.bottleneck is None:
        return "too few steps for a verdict"
    return f"waited {figures.wait_fraction:.0%} of the loop, bottleneck: {figures.bottleneck}"


def sample_breakdown(times: Mapping[str, float]) -> str:
    """A summary such as "RandAugment takes 61% of a sample (4.10 ms), decoding 30%"."""
    whole = sum(times.values()) or 1.0
    largest, *others = sorted(times, key=times.__getitem__, reverse=True)
    first = f"{largest} takes {times[largest] / whole:.0%} of a sample ({1000 * whole:.2f} ms)"
    shares = ((name, times[name] / whole) for name in others)
    return ", ".join([first, *(f"{name} {s:.0%}" for name, s in shares if s >= _LEAST_SHARE)])


def describe(epoch: int | None, figures: Figures, paths: FastPaths) -> str:
    if epoch is None:
        return "No batch has been read yet."
    count = max(figures.batches, 1)
    stages = ", ".join(
        f"{stage} {1000 * getattr(figures, f'{stage}_seconds') / count:.2f}"
        for stage in ("read", "stage", "copy", "transform", "step")
    )
    rows = {"ms per batch": stages, "verdict": verdict(figures)}
    if times := paths.extension.sample_times():
        rows["loading"] = sample_breakdown(times)
    if functions := paths.extension.costliest_functions():
        rows["in the dataset"] = ", ".join(f"{name} {s:.0%}" for name, s in functions.items())
    if figures.bottleneck is not None:
        gain = 1 + figures.wait_seconds / figures.step_seconds
        rows["most to gain"] = f"{gain:.2f}x, if the loop never waited"
        if gain > _MOST_GAIN:
            rows["most to gain"] = f"over {_MOST_GAIN}x, as the loop does little but wait"
        rows["try next"] = advise(figures, paths)
    rows |= {name.replace("_", " "): state for name, state in paths.as_dict().items()}
    if (cache := paths.cache_figures()) is not None:
        rows["cache use"] = str(cache)
    if files := paths.extension.unreadable_files():
        more = ", ..." if len(files) > _FILES_SHOWN else ""
        rows["unreadable"] = f"{len(files)} skipped: {', '.join(files[:_FILES_SHOWN])}{more}"
    title = (
        f"Epoch {epoch} on {paths.device}: {figures.batches} batches, "
        f"{figures.bytes / 1e6:.1f} MB moved, {figures.startup_seconds:.2f} s to start"
    )
    return "\n".join([title, *(_row(name, text) for name, text in rows.items())])


def _row(name: str, text: str) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=f"  {name}".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
