"""The names of classes and categories: when two are the same, and what they say."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from coldbelief.errors import InputError

_NEGATIVE = re.compile(
    r"(?<![a-z])(benign|normal|healthy|negative|neg|control|low|not?|n|false)(?![a-z])|^non(?!.?small)|^(0|-1)$",
    re.IGNORECASE,
)


def spelling_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing, Unicode form, a last full stop or a whole number's ``.0``."""
    words = unicodedata.normalize("NFKC", text).casefold().replace("\0", " ").split()
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(words).removesuffix("."))


def is_negative(label: Any) -> bool:
    return bool(_NEGATIVE.search(str(label)))


def positive_class(classes: Sequence[Any], asked: Any = None) -> Any:
    """Of two classes, the one that is not named as benign, or else the last. With more, there is none."""
    if asked is not None:
        matches = [name for name in classes if str(name).casefold() == str(asked).casefold()]
        if not matches or len(classes) != 2:
            raise InputError(f"--positive must name one of exactly two classes; here they are {list(classes)}.")
        return matches[0]
    if len(classes) != 2:
        return None
    return classes[0] if is_negative(classes[1]) and not is_negative(classes[0]) else classes[1]


def background_class(classes: Sequence[Any], positive: Any = None) -> Any:
    """The class that means "nothing was found", if the names, or the choice of a positive class, show one."""
    if positive is not None:
        return next(name for name in classes if name != positive_class(classes, positive))
    negatives = [name for name in classes if is_negative(name)]
    return negatives[0] if len(negatives) == 1 else None
