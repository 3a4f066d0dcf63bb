"""Scans in one file: NIfTI and MetaImage."""

import gzip
import io
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief.data.ct import itk
from coldbelief.data.ct.scan import Grid, Scan, require_hounsfield
from coldbelief.errors import InputError

FORMS = {".nii": "NIfTI", ".nii.gz": "NIfTI", ".mhd": "MetaImage", ".mha": "MetaImage"}
_SLAB_BYTES = 2**28


def suffix_of(path: Path) -> str:
    """Its suffix if it is a volume's, and otherwise nothing."""
    return next((suffix for suffix in FORMS if path.name.lower().endswith(suffix)), "")


def read_grid(path: Path) -> Grid:
    with itk.reading(path, FORMS[suffix_of(path)]) as reader:
        return _grid(path, reader)


def read_scan(path: Path) -> Scan:
    form = FORMS[suffix_of(path)]
    with itk.reading(path, form) as reader:
        grid = _grid(path, reader)
        if form == "NIfTI":
            _require_whole(path, reader)
        hu = np.empty(grid.shape, np.int16)
        # The reader holds two copies of what it reads, in the file's own type, so a large file comes in slabs.
        depth = max(1, _SLAB_BYTES // (hu[0].size * _voxel_bytes(reader)))
        beyond = [0] * (reader.GetDimension() - 3)
        for first in range(0, len(hu), depth):
            slab = hu[first : first + depth]
            reader.SetExtractIndex([0, 0, first, *beyond])
            reader.SetExtractSize([*slab.shape[::-1], *beyond])
            itk.read_into(slab, reader)
    require_hounsfield(str(path), hu)
    return Scan.upright(hu, grid.affine)


def _grid(path: Path, reader: Any) -> Grid:
    reader.ReadImageInformation()
    size = reader.GetSize()
    if len(size) < 3 or math.prod(size[3:]) > 1 or not all(size):
        raise InputError(f"{path} is not a 3-D scan: its size is {' x '.join(map(str, size))}.")
    if reader.GetNumberOfComponents() > 1:
        raise InputError(f"{path} is not a CT scan: it has {reader.GetNumberOfComponents()} values in each voxel.")
    steps = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:3, :3].T
    grid = Grid.checked(str(path), size[2::-1], steps[::-1], reader.GetOrigin()[:3])
    kind = itk.library().GetPixelIDValueAsString(reader.GetPixelID())
    if "unsigned" in kind or kind.startswith("8-bit"):
        raise InputError(f"{path} is not a CT scan in Hounsfield units: its type, {kind}, cannot hold air's -1000.")
    return grid


def _voxel_bytes(reader: Any) -> int:
    return itk.library().Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()


def _require_whole(path: Path, reader: Any) -> None:
    """The NIfTI reader would fill the end of a file that was cut short with zeros."""
    n_bytes = float(reader.GetMetaData("vox_offset")) + math.prod(reader.GetSize()) * (
        int(reader.GetMetaData("bitpix")) // 8
    )
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            content: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if packed else file
            content.seek(int(n_bytes) - 1)
            whole = bool(content.read(2))
    except (OSError, EOFError, zlib.error):
        whole = False
    if not whole:
        raise InputError(f"{path} is damaged or incomplete: it holds fewer voxels than its header says.")
