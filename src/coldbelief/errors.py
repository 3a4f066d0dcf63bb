"""Failures that a user can act on. The command line prints these without a traceback."""

import errno


class ColdbeliefError(Exception):
    """Base of every refusal; its message names the cause."""


class InputError(ColdbeliefError, ValueError):
    """A file, array or setting cannot be used."""


class UnusableImageError(InputError):
    """A model cannot take the image at ``index``. Whoever knows its file can say so with `naming`."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return self.naming(f"Image {self.index}")

    def naming(self, name: str) -> str:
        return f"{name} {self.problem}."


class TooLargeError(InputError):
    """A model does not fit the chip, or is too large to enumerate."""


class ForeignCheckpointError(InputError):
    """A checkpoint is from a run with other data or settings."""


class DivergenceError(ColdbeliefError, ArithmeticError):
    """Training ran away."""


class ChipError(ColdbeliefError, RuntimeError):
    """An annealer refused a problem or gave no usable answer."""


class BudgetError(ChipError):
    """The next call would use more chip time than was allowed."""


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
