"""Libraries that only some work needs, imported when it does."""

import shlex
from importlib import import_module, metadata
from typing import Any

from coldbelief.errors import ColdbeliefError


def require(module: str, extra: str) -> Any:
    """The module, or a refusal that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ColdbeliefError(
            f"This needs {module}, which cannot be imported ({error}). {how_to_install(extra)}"
        ) from error


def how_to_install(extra: str) -> str:
    lines = (line.partition(";") for line in metadata.requires("coldbelief") or ())
    packages = [package.strip() for package, _, marker in lines if marker.strip(" \"'").endswith(extra)]
    return f'Run: pip install {shlex.join(packages)} (or, in a clone of coldbelief: pip install ".[{extra}]")'
