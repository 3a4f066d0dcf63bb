"""The single figures by which models are compared."""

from typing import NamedTuple


class Measure(NamedTuple):
    """A figure's ``key`` in ``metrics.json``, the key of a list of them, and its ``title`` in a report."""

    key: str
    plural: str
    title: str


ACCURACY = Measure("accuracy", "accuracies", "accuracy")
BALANCED_ACCURACY = Measure("balanced_accuracy", "balanced_accuracies", "balanced accuracy")
C_INDEX = Measure("c_index", "c_indices", "C-index")
