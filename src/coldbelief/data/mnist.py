"""MNIST and its look-alikes, in the IDX format."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.dataset import Dataset
from coldbelief.data.targets import Labels
from coldbelief.errors import InputError

_MAX_BYTES = 2_000_000_000
_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """By set and content, such as ``("t10k", "labels")``."""
    matches = ((_NAME.fullmatch(path.name), path) for path in sorted(folder.iterdir()) if path.is_file())
    return {(match[1].lower(), match[2].lower()): path for match, path in matches if match}


def read_mnist(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images as bytes, and labels, for ``"train"`` and ``"test"``."""
    files, sets = idx_files(folder), {}
    for name, prefix in (("train", "train"), ("test", "t10k")):
        for content in ("images", "labels"):
            if (prefix, content) not in files:
                raise InputError(f"{folder} lacks MNIST's {prefix}-{content} file.")
        sets[name] = images, labels = (_read_idx(files[prefix, "images"], 3), _read_idx(files[prefix, "labels"], 1))
        if len(images) != len(labels) or images.shape[1:] != sets["train"][0].shape[1:]:
            raise InputError(
                f"{files[prefix, 'images']} has shape {images.shape}, which does not match the other files."
            )
    return sets


def reduce_to_6x6(images: np.ndarray) -> np.ndarray:
    """Ward and Bambos's 36 features: drop a border of two pixels, and average each 4x4 square."""
    if images.shape[1:] != (28, 28):
        raise InputError(f"The 6x6 reduction is of 28x28 images, not of {images.shape[1]}x{images.shape[2]}.")
    return images[:, 2:26, 2:26].reshape(-1, 6, 4, 6, 4).mean(axis=(2, 4), dtype=np.float32).reshape(-1, 36) / 255


def mnist_dataset(folder: Path) -> Dataset:
    """Pixels from 0 to 1 as features, in the files' own split."""
    sets = read_mnist(folder)
    pixels = np.concatenate([images.reshape(len(images), -1) for images, _ in sets.values()]) / np.float32(255)
    rows = pd.concat(
        pd.DataFrame(
            {"path": [f"{name}[{index}]" for index in range(len(labels))], "label": labels.astype(str), "split": name}
        )
        for name, (_, labels) in sets.items()
    ).reset_index(drop=True)
    features = pd.DataFrame(pixels, columns=[f"pixel{index}" for index in range(pixels.shape[1])], copy=False)
    return Dataset(folder, features, rows.assign(group=rows["path"]), None, Labels())


def _read_idx(path: Path, n_dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + n_dimensions}I", file.read(4 + 4 * n_dimensions))
            if magic != 0x800 + n_dimensions or not 0 < math.prod(shape) <= _MAX_BYTES:
                raise ValueError("its header is wrong, or it is over the limit of 2 GB")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (OSError, ValueError, EOFError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not an IDX file: {error}.") from error
