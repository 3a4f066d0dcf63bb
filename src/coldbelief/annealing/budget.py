"""A limit on chip time that is checked before each call, not after."""

import math
import threading

from coldbelief.errors import BudgetError

DEFAULT_PAID_SECONDS = 30.0
# A solver's estimate of a call's time is close, but is not a promise.
_MARGIN = 1.05


class Budget:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self.spent = seconds, 0.0
        self._lock = threading.Lock()

    def reserve(self, estimate: float) -> float:
        """Count a call as spent until `settle` learns better. Returns the amount that was set aside."""
        with self._lock:
            if self.spent + _MARGIN * estimate > self.seconds:
                raise BudgetError(
                    f"Stopped before exceeding the budget of {self.seconds:g} s of chip time "
                    f"({self.spent:.2f} s used). To go on from the checkpoint, run the same command again, which "
                    "starts a new budget of --chip-seconds. In Python, raise the Annealer's chip_seconds; a fit "
                    "goes on only if it was given a checkpoint folder."
                )
            self.spent += _MARGIN * estimate
        return _MARGIN * estimate

    def settle(self, reserved: float, billed: float) -> None:
        with self._lock:
            self.spent += billed - reserved
