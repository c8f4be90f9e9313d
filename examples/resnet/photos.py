"""Square crops of photographs, from a folder or from those that ship with scikit-image."""

from pathlib import Path
from typing import Any

import numpy as np

SIZE = 224
_SAMPLES = (
    *("astronaut", "camera", "chelsea", "coffee", "coins", "rocket"),
    *("brick", "grass", "clock", "hubble_deep_field"),
)
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def read(folder: Path | None = None) -> list[Any]:
    """The photographs, as RGB images of Pillow."""
    from PIL import Image

    if folder is None:
        from skimage import data

        return [Image.fromarray(getattr(data, name)()).convert("RGB") for name in _SAMPLES]
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES)
    if len(paths) < 2:
        raise ValueError(f"{folder} must hold at least two images ({', '.join(_SUFFIXES)}).")
    return [Image.open(path).convert("RGB") for path in paths]


def crops(photos: list[Any], count: int) -> np.ndarray:
    """`count` random crops, of each photograph in turn, as uint8 of (count, SIZE, SIZE, 3)."""
    rng, results = np.random.default_rng(0), []
    for i in range(count):
        photo = photos[i % len(photos)]
        side = min(photo.size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, extent - side) for extent in photo.size)
        results.append(photo.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))
    return np.stack(results)
