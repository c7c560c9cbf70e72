"""What the integrations share."""

from importlib.util import find_spec
from typing import Any

from prefetch.loader import PrefetchLoader


def require(extra: str, *packages: str) -> list[str]:
    """Those of `packages` that are installed, of which there must be one."""
    installed = [name for name in packages if find_spec(name)]
    if not installed:
        raise ModuleNotFoundError(
            f"prefetch.integrations.{extra} needs {packages[0]}, which is not installed. "
            f"Install the extra: pip install 'torch-prefetch[{extra}]'",
            name=packages[0],
        )
    return installed


def options_by_stage(
    options: dict[str, Any], train_transform: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for training and for the other stages, checked now rather than in mid-run."""
    training = options if train_transform is None else options | {"transform": train_transform}
    for chosen in (training, options):
        anywhere: dict[str, Any] = chosen | {"device": "cpu", "shared_buffers": None}
        PrefetchLoader([], **anywhere)
    return training, options


def check_unwrapped(loader: Any) -> None:
    if isinstance(loader, PrefetchLoader):
        raise TypeError(
            "This is a PrefetchLoader already, which the framework cannot shard. Pass the "
            "DataLoader itself, and give the options to the integration."
        )
