"""Where files are cached, and how they are written: either whole or not at all."""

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
    finally:
        partial.unlink(missing_ok=True)
