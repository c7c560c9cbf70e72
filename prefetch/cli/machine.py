"""The device to run on, and the versions and hardware that head every JSON document."""

import contextlib
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from prefetch import __version__
from prefetch.cli.errors import BadInput
from prefetch.device import device_module, has_streams, resolve_device
from prefetch.limits import cores

Document = dict[str, Any]


def choose_device(name: str | None) -> torch.device:
    try:
        device = resolve_device(name)
    except ValueError as error:
        absent = f"--device {name} is not available. Leave it out, or use cpu."
        raise BadInput(absent if name else error) from error
    if has_streams(device):
        device_module(device).set_device(device.index)  # pinning and the rivals use the current one
    return device


def synchronize(device: torch.device) -> None:
    device_module(device).synchronize()


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def header(format: str, version: int, device: torch.device) -> Document:
    name = getattr(device_module(device), "get_device_name", None) if has_streams(device) else None
    return {
        "format": format,
        "version": version,
        "date": datetime.now(UTC).date().isoformat(),
        "versions": {
            "prefetch": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            **{package: version_of(package) for package in ("torchvision", "triton", "numpy")},
        },
        "hardware": {
            "device": str(device),
            "device_name": name(device) if name else _processor(),
            "cpu": _processor(),
            "cores": cores(),
            "system": f"{platform.system()} {platform.machine()}",
        },
    }


def label(document: Document) -> str:
    return "{device} ({device_name}, {cores} CPU cores)".format_map(document["hardware"])


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
