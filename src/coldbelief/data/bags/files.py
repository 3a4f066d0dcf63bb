"""Opening files of tile features by their content, without holding large ones in memory."""

import hashlib
import pickle
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from coldbelief.data.bags.hdf5 import Hdf5Rows
from coldbelief.data.images import walk
from coldbelief.errors import InputError
from coldbelief.files import file_state
from coldbelief.sequences import BagReader, Images, mean_tile

SUFFIXES = frozenset({".h5", ".hdf5", ".npy", ".pt", ".pth"})
MAX_TILES, MAX_FEATURES, MAX_NUMBERS = 2_000_000, 16_384, 2**31
# Opening a file this small takes longer than reading it, so it stays in memory.
_SMALL_BYTES = 100_000
_FILES_KEPT = 2048
_ZIP_OR_PICKLE = (b"PK", b"\x80")
_allowing_arrays = threading.Lock()


class Summary(NamedTuple):
    """The number of a file's tiles, and their mean."""

    n_tiles: int
    mean: np.ndarray

    @property
    def digest(self) -> bytes:
        """A hash of the features, which is the same in every format."""
        return hashlib.sha256(b"%d " % self.n_tiles + self.mean.tobytes()).digest()


class _FileReader(BagReader):
    """Its keys are paths."""

    def read(self, key: Path) -> Any:
        state = _state(key)
        with _naming(key):
            return _read_whole(key, state) if state[1] <= _SMALL_BYTES else _open(key, state)

    def mean(self, key: Path) -> np.ndarray:
        return summarise(key).mean

    def describe(self, key: Path) -> str:
        return str(key)

    def identify(self, key: Path) -> Any:
        return file_state(key)


def feature_files(paths: Sequence[str | Path]) -> Images:
    """Return the slides that these files describe, for `BagDBN`. Nothing is opened until it is needed."""
    return Images.read_by(_FileReader(), np.array([Path(path) for path in paths], object))


def find_feature_files(folder: Path) -> list[Path]:
    """List every file of tile features below a folder, in a fixed order."""
    return sorted(file for _, files in walk(folder) for file in files if file.suffix.lower() in SUFFIXES)


def summarise(path: Path) -> Summary:
    """Read a whole file, once for as long as it does not change, and refuse it if any number is unusable."""
    return _summary(path, _state(path))


@lru_cache(maxsize=8 * _FILES_KEPT)
def _summary(path: Path, state: tuple[str, int, int]) -> Summary:
    tiles = _FileReader().read(path)
    with _naming(path):
        return Summary(len(tiles), mean_tile(tiles, str(path)))


def _state(path: Path) -> tuple[str, int, int]:
    if state := file_state(path):
        return state
    raise InputError(f"{path} does not exist.")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which are never loaded. Save the tensor alone."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, LookupError, TypeError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"{path} cannot be read as tile features: {cause.rstrip('.')}.") from error


@lru_cache(maxsize=_FILES_KEPT)
def _read_whole(path: Path, state: tuple[str, int, int]) -> Any:
    tiles = _open(path, state)
    # A small file may unpack to a large array.
    return np.array(tiles[:]) if tiles.shape[0] * tiles.shape[1] <= _SMALL_BYTES else tiles


def _open(path: Path, state: tuple[str, int, int]) -> Any:
    """Return an array that is read as it is used."""
    with path.open("rb") as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        tiles = np.load(path, mmap_mode="r")
    elif start.startswith(_ZIP_OR_PICKLE):
        tiles = _open_pytorch(path, is_zip=start.startswith(b"PK"))
    elif h5py.is_hdf5(path):
        tiles = _open_hdf5(path, state)
    else:
        raise InputError(f"{path} is damaged, or is not a file of tile features (HDF5, .npy or .pt).")
    _check_shape(path, tiles)
    return tiles


@lru_cache(maxsize=_FILES_KEPT)
def _open_hdf5(path: Path, state: tuple[str, int, int]) -> Hdf5Rows:
    return Hdf5Rows(path)


def _open_pytorch(path: Path, is_zip: bool) -> np.ndarray:
    """Load weights only. Some versions of TRIDENT save a NumPy array, so plain arrays of floats are let in too."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float16", "float32", "float64")]
    allowed = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, *dtypes]
    with _allowing_arrays, torch.serialization.safe_globals(allowed):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    if isinstance(content, dict):
        content = content.get("features", content.get("feats"))
    if isinstance(content, torch.Tensor):
        return (content.float() if content.dtype == torch.bfloat16 else content).detach().numpy()
    if not isinstance(content, np.ndarray):
        raise InputError(f"{path} must hold one tensor, alone or under the name 'features' or 'feats'.")
    return content


def _check_shape(path: Path, tiles: Any) -> None:
    shape = tuple(tiles.shape)
    if 0 in shape:
        raise InputError(f"{path} is an empty bag: it has no tiles. Leave this slide out.")
    if len(shape) != 2 or tiles.dtype.kind not in "fiub":
        raise InputError(f"{path} must hold numbers of shape (tiles, features), not {tiles.dtype} of shape {shape}.")
    if shape[0] > MAX_TILES or shape[1] > MAX_FEATURES or shape[0] * shape[1] > MAX_NUMBERS:
        raise InputError(
            f"{path} has the shape {shape}. The limits are {MAX_TILES:,} tiles, {MAX_FEATURES:,} features and "
            f"{MAX_NUMBERS:,} numbers."
        )
