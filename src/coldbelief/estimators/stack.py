"""What the two deep classifiers share: labels, validation rows, and a sampler for each layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from coldbelief.errors import InputError, TooLargeError
from coldbelief.estimators.base import Estimator
from coldbelief.grouping import deal
from coldbelief.learning.pretrain import History
from coldbelief.models import Model
from coldbelief.samplers import Annealer, Sampler
from coldbelief.samplers.names import name_of, sampler_for


class StackClassifier(ClassifierMixin, Estimator):
    sampler: Any
    validation_fraction: float

    def _logits(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of ``classes_``, calibrated on validation data."""
        return softmax(self._logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def _encode_labels(self, y: Any, n_rows: int) -> np.ndarray:
        y = column_or_1d(y, warn=True)
        if len(y) != n_rows:
            raise InputError(f"There are {n_rows} inputs but {len(y)} labels.")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("Training needs at least two classes, but the labels hold only one class.")
        return labels

    def _encode_validation(self, y_val: Any, n_rows: int) -> np.ndarray:
        y_val = column_or_1d(y_val)
        if len(y_val) != n_rows or not np.isin(y_val, self.classes_).all():
            raise InputError("y_val needs one label for each row of X_val, from the classes in y.")
        return np.searchsorted(self.classes_, y_val)

    def _hold_out(self, labels: np.ndarray, groups: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Training and validation rows. A class never loses its last group to validation."""
        if groups is not None and len(groups) != len(labels):
            raise InputError(f"There are {len(labels)} labels but {len(groups)} groups.")
        groups = np.arange(len(labels)) if groups is None else np.asarray(groups)
        held = deal(groups, labels, [1 - self.validation_fraction, self.validation_fraction], seed) == 1
        held &= ~np.isin(groups, groups[~np.isin(labels, labels[~held])])
        return np.flatnonzero(~held), np.flatnonzero(held)

    @contextmanager
    def _layer_samplers(self, default: str, shapes: Sequence[Model]) -> Iterator[list[Sampler | None]]:
        """An open sampler for each layer, or none. Every layer is checked before any is trained."""
        choice = default if self.sampler is None else self.sampler
        with ExitStack() as opened:
            if isinstance(choice, Sampler):
                opened.enter_context(choice)
            samplers: list[Sampler | None] = []
            for number, shape in enumerate(shapes, 1):
                try:
                    samplers.append(None if choice == "none" else sampler_for(choice, shape))
                except TooLargeError as error:
                    raise TooLargeError(f"Layer {number}: {error}") from error
            yield samplers

    def _export_classes(self) -> dict[str, Any]:
        return {"values": self.classes_, "dtype": self.classes_.dtype.str}

    def _restore_classes(self, saved: dict[str, Any]) -> None:
        self.classes_ = np.array(saved["values"], saved["dtype"])


def describe_layer(sampler: Sampler, model: Model, history: History) -> dict[str, Any]:
    """The record of one layer's pre-training that ``pretraining_`` holds."""
    problem = model.ising()
    record = {
        "sampler": name_of(sampler),
        "shape": list(model.parameters[0].shape),
        "coupling_rms": float(np.sqrt(np.square(problem.couplings).sum() / max(len(problem.couplings), 1))),
        "history": history,
    }
    if isinstance(sampler, Annealer):
        layout = sampler.device.layout(problem)
        record |= {
            "chip": sampler.device.name,
            "copies": layout.n_copies,
            "qubits": len(layout.labels),
            "longest_chain": int(layout.lengths.max()),
        }
    return record
