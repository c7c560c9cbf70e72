"""Generated JPEG files that cost as much to decode as ImageNet's."""

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from prefetch.cli.errors import BadInput

JPEG_COUNT = 256
JPEG_SIZE = (500, 375)  # the commonest in ImageNet


def generated_jpegs() -> Path:
    """A cached folder of photo-sized JPEGs, completed if any are missing."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = cache / "prefetch" / "jpeg-2"
    try:
        for index in range(JPEG_COUNT):
            file = root / f"class-{index % 8}" / f"{index}.jpg"
            if not file.exists() or not file.stat().st_size:
                _save_whole(_picture(index), file)
    except OSError as error:
        raise BadInput(
            f"cannot write images to {root}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error
    return root


def assorted_jpegs(folder: Path, count: int) -> Path:
    """Fill a new folder with JPEGs of odd sizes, in the encodings that are common."""
    encodings: list[tuple[str, dict[str, Any]]] = [
        ("RGB", {"subsampling": "4:2:0"}),
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"subsampling": "4:2:2", "progressive": True}),
        ("L", {}),
    ]
    folder.mkdir()
    for index in range(count):
        mode, options = encodings[index % len(encodings)]
        picture = _picture(index).crop((0, 0, 333 - 31 * (index % 8), 101 + 29 * (index % 8)))
        picture.convert(mode).save(folder / f"{index}.jpg", quality=90, **options)
    return folder


def _picture(seed: int) -> Image.Image:
    """Smooth shapes, coloured texture and fine grain, for a file of about 105 KB."""
    random = np.random.default_rng(seed)

    def blotches(levels: int, rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(random.integers(0, levels, (rows, columns, 3), np.uint8))
        return np.asarray(coarse.resize(JPEG_SIZE, Image.Resampling.BILINEAR))

    grain = random.integers(0, 10, (*JPEG_SIZE[::-1], 1), np.uint8)
    return Image.fromarray(blotches(224, 12, 16) + blotches(16, 94, 125) + grain)


def _save_whole(picture: Image.Image, file: Path) -> None:
    """Nobody sees half a file, whether this is interrupted or another process does the same."""
    file.parent.mkdir(parents=True, exist_ok=True)
    hidden = file.with_name(f".{uuid.uuid4().hex}")
    try:
        picture.save(hidden, "JPEG", quality=96, subsampling="4:4:4")  # as most of ImageNet
        hidden.replace(file)
    finally:
        hidden.unlink(missing_ok=True)
