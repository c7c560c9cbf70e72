"""The one change that is most likely to shorten a loop, given its figures and settings."""

from prefetch.device import has_streams
from prefetch.limits import cores_for_this_rank
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.figures import Figures

LEAST_GAIN = 0.1  # of the loop's time; a smaller one is not worth advice
LARGE_PHOTO_SECONDS = 0.015  # to decode about two megapixels
FULL_CACHE = 0.9  # of its budget

# The entries of `sample_times` that a kernel can shorten.
OPERATIONS = (
    *("resizing", "affine", "blur", "sharpness", "grayscale", "point table"),
    *("brightness", "contrast", "saturation", "hue", "autocontrast", "equalize"),
)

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
    return _more_workers(paths) or _cheaper_samples(paths)


def _restart_dominates(figures: Figures, paths: FastPaths) -> bool:
    if not paths.workers or paths.is_persistent:
        return False
    loop = figures.wait_seconds + figures.step_seconds
    # Persistent workers must load a first batch too.
    first_batch = paths.workers * loop / max(figures.batches, 1)
    return figures.startup_seconds - first_batch > max(LEAST_GAIN * loop, figures.wait_seconds)


def _cheaper_transform(paths: FastPaths) -> str:
    if paths.as_dict()["normalization"].startswith("off"):
        return "make transform= cheaper"
    return "make transform= cheaper if there is one, or normalize fewer or smaller images"


def _fewer_bytes(paths: FastPaths) -> str:
    if paths.as_dict()["normalization"].startswith("on"):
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
    thread = paths.as_dict()["reader_thread"]
    if thread != "on" and overlapped < (1 - LEAST_GAIN) * loop:
        depth = " and depth=2" if "depth=0" in thread else ""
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


def _cheaper_samples(paths: FastPaths) -> str:
    times = paths.extension.sample_times()
    if not times:
        return "make each sample cheaper to load, as every core has a worker already"
    largest = max(times, key=times.__getitem__)
    if largest in OPERATIONS and (advice := _missing_kernels(paths)):
        return advice
    if largest == "decoding":
        return _less_decoding(paths, times[largest])
    if largest == "resizing":
        return "resize less: store smaller images, or crop before resizing"
    if largest == "GaussianBlur" and paths.fidelity == "exact":
        return 'fidelity="close", which runs the GaussianBlur of torchvision within one level'
    if largest == "reading":
        return "use more workers than cores, as they wait for files, or move those to a faster disk"
    if largest == "dataset":
        return (
            "speed up the dataset's own code. If it waits for a disk or the network, use more "
            "workers than cores"
        )
    if largest == "cache":
        return (
            "if this lasts beyond the epoch that fills the cache, put it on a faster disk, or "
            "choose a cache_size that fits in memory"
        )
    if largest == "collation":
        return "make collate_fn cheaper" + _or_on_the_device(paths)
    return f"make {largest} cheaper, or apply it less often" + _or_on_the_device(paths)


def _missing_kernels(paths: FastPaths) -> str | None:
    state = paths.as_dict().get("kernels", "")
    if state.startswith("off") and "Numba is not installed" in state:
        return "pip install numba, for the kernels that resize, blur and change colours faster"
    if state.startswith("off") and "still compiling" in state:
        return "nothing yet: the kernels are still compiling, which they do once on each machine"
    return None


def _or_on_the_device(paths: FastPaths) -> str:
    if not has_streams(paths.device):
        return ""
    return ", or do its work on the device for the whole batch, in transform="


def _less_decoding(paths: FastPaths, seconds: float) -> str:
    cache, states = paths.extension.cache_figures(), paths.as_dict()
    is_jpeg = "libjpeg" in states["decode"]
    if is_jpeg and seconds > LARGE_PHOTO_SECONDS and paths.fidelity != "draft":
        return 'fidelity="draft", which decodes large photos at a reduced scale before a resize'
    if cache is None:
        return "cache=True, so that later epochs decode nothing"
    if states["cache"].startswith("off") or "cannot write" in states["cache"]:
        return "remove what blocks the cache, as named below"
    if cache.size >= FULL_CACHE * cache.budget:
        return "a larger cache_size, as the cache is full; or store smaller images"
    return "nothing yet: the cache is filling, and will serve these images in the next epoch"
