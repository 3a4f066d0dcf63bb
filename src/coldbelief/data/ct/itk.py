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
    reader.SetImageIO({"DICOM": "GDCMImageIO", "MetaImage": "MetaImageIO"}[form])
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError:
        raise InputError(f"{path} is damaged or incomplete, or is not a {form} image.") from None


def planes(reader: Any, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield the planes of the reader's voxels, which have this shape. Each is valid until the next is asked for."""
    image = reader.Execute()
    yield from library().GetArrayViewFromImage(image).reshape(shape)
