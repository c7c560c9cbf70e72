"""The one change that is most likely to shorten a loop, given its figures and settings."""

from prefetch.limits import cores_for_this_rank
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.figures import Figures

LEAST_GAIN = 0.1  # of the loop's time; a smaller one is not worth advice

OPTIMIZE = "prefetch.optimize(loader) in place of PrefetchLoader (optimize=True under a framework)"


def advise(figures: Figures, paths: FastPaths) -> str:
    if _restart_dominates(figures, paths):
        return "persistent_workers=True, so that later epochs do not start the workers again"
    if figures.bottleneck == "compute":
        return "nothing here: the data keeps up, so speed up the step itself"
    if figures.bottleneck == "copy" and figures.transform_seconds > figures.copy_seconds:
        return _cheaper_transform(paths)
    if figures.bottleneck == "copy" or figures.stage_seconds > figures.read_seconds:
        return _fewer_bytes(paths)
    if paths.workers is None:
        return _faster_iterable(figures, paths)
    if paths.workers and paths.could_be_optimized:
        return f"{OPTIMIZE}: it speeds up the image work in the workers"
    return (
        _more_workers(paths)
        or paths.extension.advise(paths.device)
        or "make each sample cheaper to load, as every core has a worker already"
    )


def _restart_dominates(figures: Figures, paths: FastPaths) -> bool:
    if not paths.workers or paths.is_persistent:
        return False
    loop = figures.wait_seconds + figures.step_seconds
    # Persistent workers must load a first batch too.
    first_batch = paths.workers * loop / max(figures.batches, 1)
    return figures.startup_seconds - first_batch > max(LEAST_GAIN * loop, figures.wait_seconds)


def _cheaper_transform(paths: FastPaths) -> str:
    remedies = ["make transform= cheaper"] if paths.has_transform else []
    if paths.normalizes or not remedies:
        remedies.append(f"{'normalize' if paths.normalizes else 'move'} fewer or smaller images")
    return ", or ".join(remedies)


def _fewer_bytes(paths: FastPaths) -> str:
    if paths.normalizes:
        return "move fewer bytes: smaller images, and keep_on_cpu= for unused fields"
    if paths.could_be_optimized:
        return f"{OPTIMIZE}: it moves images as uint8 where it can"
    return (
        "move fewer bytes: load images as uint8 and pass mean= and std=, "
        "and keep_on_cpu= for unused fields"
    )


def _faster_iterable(figures: Figures, paths: FastPaths) -> str:
    """Advice for a source that is not a DataLoader."""
    loop = figures.wait_seconds + figures.step_seconds
    overlapped = max(figures.read_seconds + figures.stage_seconds, figures.step_seconds)
    if not paths.has_thread and overlapped < (1 - LEAST_GAIN) * loop:
        depth = " and depth=2" if paths.depth == 0 else ""
        return (
            f"background=True{depth}, to read during the step, if the source has no workers of "
            "its own and may run on another thread"
        )
    return "read the source in parallel, as a DataLoader does with num_workers"


def _more_workers(paths: FastPaths) -> str | None:
    available = cores_for_this_rank()
    if paths.workers is None or paths.workers >= available:
        return None
    condition = "" if paths.is_indexed else ", if the dataset splits its data among that many"
    return (
        f"num_workers={available} in place of {paths.workers}{condition}. "
        "`prefetch tune` finds the best number"
    )
