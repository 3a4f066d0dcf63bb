"""A temporary file for pixels that would not fit in memory."""

import tempfile
import threading
import weakref

import numpy as np


class Spool:
    """A nameless file that threads may share. It is removed when nothing refers to it any more."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def append(self, array: np.ndarray) -> int:
        """Write a contiguous array at the end of the file, and return its offset."""
        with self.lock:
            offset = self.file.seek(0, 2)
            self.file.write(array.data)
        return offset

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        with self.lock:
            self.file.seek(offset)
            self.file.readinto(array.data)
        return array
