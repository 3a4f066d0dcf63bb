"""Where files are cached, and how they are written: either whole or not at all."""

import glob
import os
import uuid
from pathlib import Path

import platformdirs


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
