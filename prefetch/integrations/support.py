"""What the integrations share."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from prefetch.device import DeviceLike
from prefetch.loader import PrefetchLoader
from prefetch.vision.attach.extension import OWN_OPTIONS, loader_options

# The integrations rely on internals, and have been tested from these versions on.
OLDEST = {
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "accelerate": "1.10",
    "transformers": "4.57",
}


def require(extra: str, *packages: str) -> list[str]:
    """Those of `packages` that are installed and new enough, of which there must be one."""
    remedy = f"Install the extra: pip install 'torch-prefetch[{extra}]'"
    versions = {name: import_module(name).__version__ for name in packages if find_spec(name)}
    if not versions:
        raise ModuleNotFoundError(
            f"prefetch.integrations.{extra} needs {packages[0]}, which is not installed. {remedy}",
            name=packages[0],
        )
    # A pre-release of the oldest version counts too, and ".dev0" sorts before them all.
    usable = [
        name for name in versions if Version(versions[name]) >= Version(f"{OLDEST[name]}.dev0")
    ]
    if not usable:
        name, version = versions.popitem()
        raise ImportError(
            f"prefetch.integrations.{extra} needs {name} {OLDEST[name]} or later, and {version} "
            f"is installed. {remedy}",
            name=name,
        )
    return usable


def for_one_loader(options: dict[str, Any], device: DeviceLike) -> dict[str, Any]:
    """An integration's options as a `PrefetchLoader`'s. `device` is the framework's."""
    options = {"device": device} | options
    optimize = options.pop("optimize", False)
    if not isinstance(optimize, bool):
        raise TypeError(f"optimize must be True or False, not {optimize!r}.")
    if optimize:
        device = options.pop("device")
        return loader_options(**options) | {"device": device}
    if given := [name for name in OWN_OPTIONS if name in options]:
        raise TypeError(f"{given[0]}= is an option of prefetch.optimize. Add optimize=True.")
    return options


def options_by_stage(
    options: dict[str, Any], train_transform: Callable[[Any], Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for training and for the other stages, checked now rather than in mid-run."""
    training = options if train_transform is None else options | {"transform": train_transform}
    for chosen in (training, options):
        anywhere: dict[str, Any] = chosen | {"device": "cpu", "shared_buffers": None}
        PrefetchLoader([], **for_one_loader(anywhere, "cpu"))
    return training, options


def check_unwrapped(loader: object) -> None:
    if isinstance(loader, PrefetchLoader):
        raise TypeError(
            "This is a PrefetchLoader already, which the framework cannot shard. Pass the "
            "DataLoader itself, and give the options to the integration."
        )
