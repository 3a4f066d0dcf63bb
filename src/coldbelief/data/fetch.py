"""Downloading public data into the user's cache."""

import gzip
import hashlib
import zlib
from pathlib import Path

import pooch

from coldbelief.errors import InputError
from coldbelief.files import cache_folder
from coldbelief.progress import track

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
# Of the uncompressed bytes, since mirrors compress them differently.
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte.gz": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte.gz": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte.gz": "27ae3e4e09519cfbb04c329615203637",
}


def fetch(name: str, url: str | None = None) -> Path:
    """The folder that holds the data set. Only files that are missing or damaged are downloaded."""
    if name.casefold() != "mnist":
        raise InputError(f"There is no data set {name!r} to fetch; there is only mnist.")
    folder = cache_folder() / "mnist"
    for file, checksum in track("Downloading", MNIST_MD5.items(), len(MNIST_MD5)):
        if _checksum(folder / file) == checksum:
            continue
        (folder / file).unlink(missing_ok=True)
        address = f"{(url or MNIST_URL).rstrip('/')}/{file}"
        try:
            pooch.create(folder, "", registry={file: None}, urls={file: address}).fetch(file)
        except (OSError, ValueError) as error:
            raise InputError(f"{address} could not be downloaded ({error}). Name another mirror with --url.") from error
        if _checksum(folder / file) != checksum:
            (folder / file).unlink()
            raise InputError(f"{address} has the wrong checksum, so it was discarded.")
    return folder


def _checksum(path: Path) -> str | None:
    try:
        with gzip.open(path) as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    except (OSError, EOFError, zlib.error):
        return None
