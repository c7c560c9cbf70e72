"""The statistics in words: the verdict, the most that could be gained, and what to try."""

from typing import TYPE_CHECKING

from prefetch.device import cores
from prefetch.stats.fast_paths import FastPaths

if TYPE_CHECKING:
    from prefetch.stats.summary import Figures


def verdict(figures: "Figures") -> str:
    if figures.bottleneck is None:
        return "too few steps for a verdict"
    return f"waited {figures.wait_fraction:.0%} of the loop, bottleneck: {figures.bottleneck}"


def describe(epoch: int | None, figures: "Figures", paths: FastPaths) -> str:
    if epoch is None:
        return "No batch has been read yet."
    count = max(figures.batches, 1)
    stages = ", ".join(
        f"{stage} {1000 * getattr(figures, f'{stage}_seconds') / count:.2f}"
        for stage in ("read", "stage", "copy", "transform", "step")
    )
    rows = {"ms per batch": stages, "verdict": verdict(figures)}
    if figures.bottleneck is not None:
        gain = 1 + figures.wait_seconds / figures.step_seconds
        rows["most to gain"] = f"{gain:.2f}x, if the loop never waited"
        rows["try next"] = _advice(figures, paths)
    rows |= {name.replace("_", " "): state for name, state in paths.as_dict().items()}
    if (cache := paths.extension.cache_figures()) is not None:
        rows["cache use"] = str(cache)
    title = (
        f"Epoch {epoch} on {paths.device}: {figures.batches} batches, "
        f"{figures.bytes / 1e6:.1f} MB moved, {figures.startup_seconds:.2f} s to start"
    )
    return "\n".join([title, *(f"  {name:<16}{text}" for name, text in rows.items())])


def _advice(figures: "Figures", paths: FastPaths) -> str:
    states = paths.as_dict()
    normalizes = states["normalization"].startswith("on")
    if figures.bottleneck == "compute":
        if figures.startup_seconds > 0.1 * figures.step_seconds and paths.workers:
            return "the data keeps up; persistent_workers=True shortens the start of later epochs"
        return "nothing here: the data keeps up, so speed up the step itself"
    if figures.bottleneck == "copy":
        if figures.transform_seconds > figures.copy_seconds:
            return "make normalization or transform cheaper, as with dtype=torch.bfloat16"
        if not normalizes:
            return "move fewer bytes: load images as uint8, and pass mean= and std="
        return "move fewer bytes: smaller images or dtypes, and keep_on_cpu= for unused fields"
    if paths.workers == 0:
        return f"give the DataLoader workers: num_workers={cores()}"
    if paths.workers is not None and paths.workers < cores():
        return f"more workers than {paths.workers}, up to {cores()}; `prefetch tune` finds the best"
    if states["reader_thread"] != "on":
        return "background=True with depth above 0, if the source may be read from another thread"
    if paths.workers and not normalizes:
        return "take ToTensor and Normalize out of the workers with normalize_on_device(loader)"
    return "make each sample cheaper to load: store images smaller, or decoded"
