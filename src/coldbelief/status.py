"""The values of the ``status`` column, and the reasons for them. Only an input that is ``OK`` gets a diagnosis."""

from typing import NamedTuple

import numpy as np

OK = "ok"
UNFAMILIAR = "unfamiliar"
NO_TISSUE = "no_tissue"
UNREADABLE = "unreadable"

NOTHING_TO_READ = "No tissue was found."
DISPUTED = "It fits two of the laboratories that the model knows, and would get another diagnosis in each."


class Assessment(NamedTuple):
    """Each case's probabilities, and the reason why it gets no diagnosis, which is "" if it gets one."""

    probabilities: np.ndarray
    reason: np.ndarray

    @property
    def status(self) -> np.ndarray:
        return status_for(self.reason)


def status_for(reason: np.ndarray) -> np.ndarray:
    return np.where(reason == "", OK, np.where(reason == NOTHING_TO_READ, NO_TISSUE, UNFAMILIAR))


def unlike_training(respects: str) -> str:
    """Give the reason for an input that is unfamiliar in these respects."""
    return f"Unlike the training data in {respects}. If it comes from a new laboratory, see: coldbelief adapt --help"
