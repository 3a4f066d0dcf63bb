"""Libraries that only some work needs, imported when it does."""

from importlib import import_module
from typing import Any

from coldbelief.errors import ColdbeliefError


def require(module: str, extra: str) -> Any:
    """The module, or a refusal that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ColdbeliefError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'In the coldbelief folder, run: pip install ".[{extra}]"'
        ) from error
