"""Generated JPEG files that cost as much to decode as ImageNet's."""

import os
import uuid
from pathlib import Path

import numpy as np
from PIL import Image

from prefetch.cli.errors import BadInput

JPEG_COUNT = 256
JPEG_SIZE = (500, 375)  # the commonest in ImageNet


def generated_jpegs() -> Path:
    """A cached folder of photo-sized JPEGs, completed if any are missing."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = cache / "prefetch" / "jpeg-1"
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


def _picture(seed: int) -> Image.Image:
    """Smooth shapes and fine grain, for a file about as large as a photo's."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 208, (12, 16, 3), np.uint8))
    smooth = np.asarray(shapes.resize(JPEG_SIZE, Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 48, (*smooth.shape[:2], 1), np.uint8))


def _save_whole(picture: Image.Image, file: Path) -> None:
    """Nobody sees half a file, whether this is interrupted or another process does the same."""
    file.parent.mkdir(parents=True, exist_ok=True)
    hidden = file.with_name(f".{uuid.uuid4().hex}")
    try:
        picture.save(hidden, "JPEG", quality=90)
        hidden.replace(file)
    finally:
        hidden.unlink(missing_ok=True)
