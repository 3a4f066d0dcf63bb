"""Where files are cached, and how they are written: either whole or not at all."""

import glob
import os
import uuid
import zlib
from pathlib import Path

import platformdirs

_SEAL_BYTES = 9
_BLOCK_BYTES = 2**20


def cache_folder() -> Path:
    return Path(os.environ.get("COLDBELIEF_CACHE") or platformdirs.user_cache_dir("coldbelief"))


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace ``path`` in one step, so that a kill or a full disk leaves its old content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_sealed(path: Path, content: bytes) -> None:
    """Write a file that ends with a line that holds its checksum, for `is_intact`."""
    write_atomically(path, content + _seal(zlib.crc32(content)))


def is_intact(path: Path) -> bool:
    """Tell whether a file exists and is still as `write_sealed` wrote it."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size - _SEAL_BYTES
            checksum = 0
            for start in range(0, size, _BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), checksum)
            return file.read() == _seal(checksum)
    except OSError:
        return False


def read_sealed(path: Path) -> bytes | None:
    """Return what `write_sealed` was given, or None if the file is missing or damaged."""
    return path.read_bytes()[:-_SEAL_BYTES] if is_intact(path) else None


def _seal(checksum: int) -> bytes:
    return b"\n%08x" % checksum


def remove_leftovers(path: Path) -> None:
    """Of writes to ``path`` that were killed. Only for a caller that knows that nobody is writing it."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        partial.unlink(missing_ok=True)


def file_state(path: Path) -> tuple[str, int, int] | None:
    """Return a file's name, size and time of change, which stand for its content. None if it cannot be reached."""
    try:
        state = path.stat()
    except (OSError, ValueError):
        return None
    return str(path), state.st_size, state.st_mtime_ns
