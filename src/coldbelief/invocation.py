"""The command line that is running, for reports to record and for suggestions to build on."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_typed: ContextVar[tuple[str, ...]] = ContextVar("typed", default=())


@contextmanager
def typed_as(arguments: Sequence[str]) -> Iterator[None]:
    """Record the arguments that followed ``coldbelief``, for everything that runs inside."""
    token = _typed.set(tuple(arguments))
    try:
        yield
    finally:
        _typed.reset(token)


def typed_arguments() -> tuple[str, ...]:
    """Return the arguments of the running command. A workflow that was called from Python has none."""
    return _typed.get()


def shell_command(arguments: Sequence[str], changes: Mapping[str, str] | None = None) -> str:
    """Quote a command for a shell. Each option in ``changes`` is added, in place of any value that it had."""
    changes = changes or {}
    kept = []
    words = iter(arguments)
    for word in words:
        if word in changes:
            next(words, None)
        elif word.partition("=")[0] not in changes:
            kept.append(word)
    added = [word for option in changes.items() for word in option]
    # The command still ends with its destination, if it did.
    end = len(kept) - 2 * (kept[-2:-1] == ["--out"])
    return shlex.join(["coldbelief", *kept[:end], *added, *kept[end:]])
