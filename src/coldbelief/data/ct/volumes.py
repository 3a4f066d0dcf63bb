"""Scans in one file: NIfTI and MetaImage."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief.data.ct import itk, nifti
from coldbelief.data.ct.scan import Grid, Scan, require_hounsfield, store_rounded
from coldbelief.errors import InputError

FORMS = {".nii": "NIfTI", ".nii.gz": "NIfTI", ".mhd": "MetaImage", ".mha": "MetaImage"}
_SLAB_BYTES = 2**28


def suffix_of(path: Path) -> str:
    """Its suffix if it is a volume's, and otherwise nothing."""
    return next((suffix for suffix in FORMS if path.name.lower().endswith(suffix)), "")


def read_grid(path: Path) -> Grid:
    if FORMS[suffix_of(path)] == "NIfTI":
        with nifti.reading(path) as (image, _):
            return _nifti_grid(path, image)
    with itk.reading(path, "MetaImage") as reader:
        return _metaimage_grid(path, reader)


def read_scan(path: Path) -> Scan:
    grid = read_grid(path)
    hu = np.empty(grid.shape, np.int16)
    if FORMS[suffix_of(path)] == "NIfTI":
        with nifti.reading(path) as (image, stream):
            store_rounded(path, hu, nifti.planes(image, stream))
    else:
        _read_metaimage(path, hu)
    require_hounsfield(str(path), hu)
    return Scan.upright(hu, grid.affine)


def _read_metaimage(path: Path, hu: np.ndarray) -> None:
    with itk.reading(path, "MetaImage") as reader:
        reader.ReadImageInformation()
        # The reader holds two copies of what it reads, in the file's own type, so a large file comes in slabs.
        voxel_bytes = itk.library().Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        depth = max(1, _SLAB_BYTES // (hu[0].size * voxel_bytes))
        beyond = [0] * (reader.GetDimension() - 3)
        for first in range(0, len(hu), depth):
            slab = hu[first : first + depth]
            reader.SetExtractIndex([0, 0, first, *beyond])
            reader.SetExtractSize([*slab.shape[::-1], *beyond])
            store_rounded(path, slab, itk.planes(reader, slab.shape))


def _metaimage_grid(path: Path, reader: Any) -> Grid:
    reader.ReadImageInformation()
    size = reader.GetSize()
    _require_volume(path, size, reader.GetNumberOfComponents())
    steps = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:3, :3].T
    grid = Grid.checked(str(path), size[2::-1], steps[::-1], reader.GetOrigin()[:3])
    kind = itk.library().GetPixelIDValueAsString(reader.GetPixelID())
    if "unsigned" in kind or kind.startswith("8-bit"):
        raise _cannot_hold_air(path, kind)
    return grid


def _nifti_grid(path: Path, image: Any) -> Grid:
    size, kind = image.shape, image.get_data_dtype()
    n_values = len(kind.names or "") or (2 if kind.kind == "c" else math.prod(size[4:]))
    _require_volume(path, size[:4], n_values)
    steps, origin = nifti.geometry(image.header)
    grid = Grid.checked(str(path), size[2::-1], steps[::-1], origin)
    is_rescaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
    if not is_rescaled and (kind.kind == "u" or kind.itemsize == 1):
        raise _cannot_hold_air(path, kind.name)
    return grid


def _require_volume(path: Path, size: tuple[int, ...], n_values: int) -> None:
    if len(size) < 3 or math.prod(size[3:]) > 1 or min(size) < 1:
        raise InputError(f"{path} is not a 3-D scan: its size is {' x '.join(map(str, size))}.")
    if n_values > 1:
        raise InputError(f"{path} is not a CT scan: it has {n_values} values in each voxel.")


def _cannot_hold_air(path: Path, kind: str) -> InputError:
    return InputError(f"{path} is not a CT scan in Hounsfield units: its type, {kind}, cannot hold air's -1000.")
