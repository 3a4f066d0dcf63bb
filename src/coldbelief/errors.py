"""Failures that a user can act on. The command line prints these without a traceback."""


class ColdbeliefError(Exception):
    """Base of every refusal; its message names the cause."""


class InputError(ColdbeliefError, ValueError):
    """A file, array or setting cannot be used."""


class UnreadableImageError(InputError):
    """One image cannot be decoded."""


class TooLargeError(InputError):
    """A model does not fit the chip, or is too large to enumerate."""


class DivergenceError(ColdbeliefError, ArithmeticError):
    """Training ran away."""


class ChipError(ColdbeliefError, RuntimeError):
    """An annealer refused a problem or gave no usable answer."""
