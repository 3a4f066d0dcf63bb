"""SimpleITK, kept quiet: its warnings and errors may quote a file's tags."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief import extras
from coldbelief.errors import InputError


def library() -> Any:
    sitk = extras.require("SimpleITK", "ct")
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    return sitk


@contextmanager
def reading(path: Path, form: str) -> Iterator[Any]:
    """A reader of that one format, so that a file's content cannot choose another."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    reader = library().ImageFileReader()
    reader.SetImageIO({"DICOM": "GDCMImageIO", "NIfTI": "NiftiImageIO", "MetaImage": "MetaImageIO"}[form])
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError:
        raise InputError(f"{path} is damaged or incomplete, or is not a {form} image.") from None


def read_into(target: np.ndarray, reader: Any) -> None:
    """Fill int16 ``target`` with the reader's voxels, rounded."""
    image = reader.Execute()
    for plane, values in zip(target, library().GetArrayViewFromImage(image).reshape(target.shape), strict=True):
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"{reader.GetFileName()} contains NaN or infinity.")
        plane[:] = values if values.dtype == np.int16 else np.rint(values.astype(np.float32)).clip(-(2**15), 2**15 - 1)
