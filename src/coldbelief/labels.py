"""The names of classes and categories: when two are the same, and what they say."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from coldbelief.errors import InputError

# Whole names only, in lower case and with single spaces between their words.
_NOTHING_FOUND = re.compile(
    r"(lung |generated )?(benign|normal|healthy)( lung)?( tissue| controls?)?|lung n|negative|neg|controls?|background"
    r"|(no|non|not) ?(tumou?r|cancer(ous)?|nodule|malignant|neoplastic|lesion|finding)s?"
)
# These mean the same only as one of two answers. Among more classes they are grades or codes.
_NO = {"no", "n", "false", "low", "0", "-1"}

UNLABELLED = ("", "unlabelled", "unlabeled", "unknown")
"""Where cases may lack labels, these stand for none, unless the model has such a class."""


def spelling_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing, Unicode form, a last full stop or a whole number's ``.0``."""
    words = unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split()
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(words).removesuffix("."))


def means_nothing_found(label: Any, n_classes: int) -> bool:
    """Tell whether a class's whole name, such as benign, says that nothing was found. A word within it never does."""
    name = spelling_key(str(label))
    return (n_classes == 2 and name in _NO) or bool(_NOTHING_FOUND.fullmatch(" ".join(re.split(r"[\s_-]+", name))))


def class_named(classes: Sequence[Any], asked: Any, option: str) -> Any:
    """Find a class by its name in any spelling, or refuse the ``option`` that gave the name."""
    matches = [name for name in classes if spelling_key(str(name)) == spelling_key(str(asked))]
    if not matches:
        raise InputError(f"{option} must name one of the classes {list(classes)}, not {asked!r}.")
    return matches[0]


def positive_class(classes: Sequence[Any], asked: Any = None, background: Any = "auto") -> Any:
    """Of two classes, return the one that is not the background, or else the last. Of more, there is none."""
    if asked is not None and len(classes) != 2:
        raise InputError(f"--positive must name one of exactly two classes; here they are {list(classes)}.")
    if asked is not None:
        return class_named(classes, asked, "--positive")
    if len(classes) != 2:
        return None
    return classes[0] if background_class(classes, None, background) == classes[1] else classes[1]


def background_class(classes: Sequence[Any], positive: Any = None, asked: Any = "auto") -> Any:
    """Return the class that means that nothing was found, or None if there is none.

    Unless one is ``asked`` for, it is the first that is so named, or else the other of two beside a ``positive`` one.
    """
    if asked != "auto":
        return None if asked is None else class_named(classes, asked, "--background")
    named = [name for name in classes if means_nothing_found(name, len(classes))]
    if 0 < len(named) < len(classes):
        return named[0]
    return None if positive is None else next(name for name in classes if name != positive_class(classes, positive))


def backgrounds_among(classes: Sequence[Any], background: Any) -> np.ndarray:
    """Mark the background, and any classes whose names mean what its does, as normal does beside benign."""
    is_named = np.array([means_nothing_found(name, len(classes)) for name in classes])
    is_background = np.array([name == background for name in classes])
    return is_named if is_named[is_background].any() and not is_named.all() else is_background
