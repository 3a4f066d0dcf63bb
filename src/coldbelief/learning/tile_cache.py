"""What a model found in the tiles of one slide or image, kept on disk by content and model."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from coldbelief import __version__
from coldbelief.files import cache_folder, write_atomically

Arrays = dict[str, np.ndarray]

_DAYS_KEPT = 30


def cached(content: bytes, model: str, compute: Callable[[], Arrays]) -> Arrays:
    """An entry that is missing or damaged is computed again."""
    name = hashlib.sha256(f"{__version__} {model} ".encode() + content).hexdigest()
    path = _tidied(cache_folder() / "tiles") / f"{name[:40]}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        arrays = safetensors.numpy.load_file(path)
        path.touch()
        return arrays
    arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
    write_atomically(path, safetensors.numpy.save(arrays))
    return arrays


@cache
def _tidied(folder: Path) -> Path:
    """Once in a process, remove what has gone unused."""
    for path in folder.glob("*"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _DAYS_KEPT * 24 * 3600:
                path.unlink()
    return folder
