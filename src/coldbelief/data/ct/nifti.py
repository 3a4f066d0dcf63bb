"""NIfTI files, read with nibabel. ITK would drop the shear by which they record a tilted gantry."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief import extras
from coldbelief.errors import InputError

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_LPS_FROM_RAS = np.diag([-1.0, -1.0, 1.0])
_LAST_CODE_OF_THE_PATIENT = 2


@contextmanager
def reading(path: Path) -> Iterator[tuple[Any, io.BufferedIOBase]]:
    """Yield the image, whose voxels are not read yet, and its stream. The content says whether it is compressed."""
    nibabel = extras.require("nibabel", "ct")
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    failures = (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError, zlib.error)
    try:
        with path.open("rb") as file:
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            is_second_version = nibabel.Nifti2Header.may_contain_header(stream.read(540))
            stream.seek(0)
            yield (nibabel.Nifti2Image if is_second_version else nibabel.Nifti1Image).from_stream(stream), stream
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, OverflowError, *failures):
        raise InputError(f"{path} is damaged or incomplete, or is not a NIfTI image.") from None


def geometry(header: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the step along each stored axis as a row, and the origin, in LPS millimetres."""
    sform, code = header.get_sform(coded=True)
    is_in_patient = 0 < code <= _LAST_CODE_OF_THE_PATIENT
    affine = header.get_qform() if header["qform_code"] and not is_in_patient else sform
    unit = _MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)
    if affine is None:
        return np.diag(header["pixdim"][1:4]) * unit, np.zeros(3)
    placed = unit * _LPS_FROM_RAS @ affine[:3]
    return placed[:, :3].T, placed[:, 3]


def planes(image: Any, stream: io.BufferedIOBase) -> Iterator[np.ndarray]:
    """Yield the rescaled planes in their stored order, each with its last stored axis first."""
    beyond = (0,) * (len(image.shape) - 3)
    for index in range(image.shape[2]):
        yield image.dataobj[:, :, index, *beyond].T
    stream.read(1)  # at its end, gzip checks its checksum
