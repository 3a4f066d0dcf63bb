"""The deep belief network for rows of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.errors import InputError
from coldbelief.estimators.rbm import MAX_WEIGHTS, RBM
from coldbelief.estimators.stack import StackClassifier, describe_layer
from coldbelief.learning.batches import derive_seed, stream, updates_per_epoch
from coldbelief.learning.calibration import calibrate, calibrated_loss
from coldbelief.learning.checkpoint import Checkpoint, Tensors, nest, unnest
from coldbelief.learning.dense import ACTIVATIONS, DenseNet
from coldbelief.learning.finetune import Schedule, Shard, finetune
from coldbelief.learning.rows import NUMBERS, ArrayRows, as_table, holds_probabilities, mean_and_scale
from coldbelief.learning.threads import reproducible_threads
from coldbelief.models import BinaryRBM, GaussianRBM, Model, RestrictedModel
from coldbelief.samplers import Annealer

_WIDE = 100
_SHARDED_WEIGHTS = 100_000
_FEWEST_UPDATES = 300


class DBNClassifier(StackClassifier):
    """A stack of RBMs, pre-trained one on another and then fine-tuned by backpropagation.

    Features from 0 to 1 get a binary first layer. Any others are standardised, and get a Gaussian one.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int
    sampler : Sampler or str, optional
        For pre-training; by default ``PCD()``. ``"auto"`` is the simulated annealer for layers that fit it, and
        ``"none"`` starts from random weights.
    pretrain_updates : int or "auto"
        For each layer. ``"auto"`` is five epochs but at least 300 updates; on a chip, 300.
    activation : {"silu", "logistic"}
        Of the hidden units in fine-tuning. Logistic ones are the RBMs' own; smooth rectified ones learn better.
    max_epochs : int
        Of fine-tuning. An epoch counts at least ten updates.
    batch_size, learning_rate, weight_decay
        Of fine-tuning, by AdamW. The ``"auto"`` rate is lower for wider layers.
    dropout : float or "auto"
        The share of each layer's inputs that fine-tuning drops. ``"auto"`` spares layers of under 100.
    validation_fraction : float
        Share of the groups held out for early stopping and calibration, unless ``fit`` is given ``X_val``.
    random_state : int, RandomState or None

    Attributes
    ----------
    classes_ : ndarray
    rbms_ : list of RBM
        The stack as it was pre-trained, which `sample` draws from. Its input is ``(X - mean_) / scale_``.
    mean_, scale_ : ndarray of shape (n_features,)
    pretraining_, validation_losses_
        As for `ConvDBNClassifier`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **StackClassifier._parameter_constraints,
        "hidden_layer_sizes": ["array-like"],
        "pretrain_updates": [Interval(Integral, 1, None, closed="left"), StrOptions({"auto"})],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "dropout": [Interval(Real, 0, 1, closed="left"), StrOptions({"auto"})],
    }

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (128, 64),
        *,
        sampler: Any = None,
        pretrain_updates: int | str = "auto",
        activation: str = "silu",
        max_epochs: int = 50,
        batch_size: int = 256,
        learning_rate: float | str = "auto",
        weight_decay: float = 0.03,
        dropout: float | str = "auto",
        validation_fraction: float = 0.1,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.sampler = sampler
        self.pretrain_updates = pretrain_updates
        self.activation = activation
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.dropout = dropout
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        X_unlabelled: Any = None,
        checkpoint: str | Path | None = None,
    ) -> Self:
        """Pre-train, fine-tune and calibrate. The arguments are those of `ConvDBNClassifier.fit`."""
        self._validate_params()
        self._forget()
        X, y = validate_data(self, as_table(X), y, dtype=NUMBERS)
        labels = self._encode_labels(y, len(X))
        held, unlabelled = (X[:0] if each is None else self._validate(each) for each in (X_val, X_unlabelled))
        held_labels = labels[:0] if X_val is None else self._encode_validation(y_val, len(held))
        seed, folder = self._seed_and_checkpoint(
            checkpoint, X, labels, self._group_codes(groups), held, held_labels, unlabelled
        )
        if X_val is None:
            kept, out = self._hold_out(labels, groups, seed)
            X, labels, held, held_labels = X[kept], labels[kept], X[out], labels[out]

        with reproducible_threads():
            self._pretrain(np.concatenate([X, unlabelled]) if len(unlabelled) else X, seed, folder)
            self.network_ = DenseNet(self._sizes, self.activation)
            self.network_.initialise(
                [rbm._restricted() for rbm in self.rbms_], self._rows(X).survey(), stream(seed, "start")
            )
            task = _RowTask(self._rows(X), labels, self._rows(held), held_labels, self._dropout())
            self.validation_losses_ = finetune(
                self.network_, task, self._schedule(len(X)), seed, folder.within("fine-tuning")
            )
            self.blend_ = calibrate(self._scores(held)[:, None], held_labels, np.ones(1))
        return self

    def sample(self, n_samples: int = 1) -> np.ndarray:
        """Rows from the pre-trained stack: the top RBM is sampled, and each layer draws the one below."""
        check_is_fitted(self, "blend_")
        if not self.rbms_:
            raise InputError("This network was not pre-trained, so it has no generative model to sample.")
        top = self.rbms_[-1]
        visible = top._draw(top._model(), n_samples)
        for rbm in reversed(self.rbms_[:-1]):
            visible = rbm._restricted().visible_given(visible, top._random())
        return visible.numpy() * self.scale_ + self.mean_

    @property
    def _sizes(self) -> list[int]:
        return [self.n_features_in_, *map(int, self.hidden_layer_sizes), len(self.classes_)]

    def _validate(self, X: Any) -> np.ndarray:
        return validate_data(self, as_table(X), dtype=NUMBERS, reset=False)

    def _rows(self, X: np.ndarray, dtype: torch.dtype = torch.float32) -> ArrayRows:
        if not self.mean_.any() and (self.scale_ == 1).all():
            return ArrayRows(X, lambda rows: rows.to(dtype))
        mean, scale = torch.tensor(self.mean_), torch.tensor(self.scale_)
        return ArrayRows(X, lambda rows: ((rows.double() - mean) / scale).to(dtype))

    def _layer_shapes(self, X: Any) -> list[RestrictedModel]:
        """A blank RBM of each layer's kind and size."""
        self._check_sizes("hidden_layer_sizes", 65_536)
        sizes = list(pairwise([X.shape[1], *map(int, self.hidden_layer_sizes)]))
        if sum(below * above for below, above in sizes) > MAX_WEIGHTS:
            raise InputError(f"These layers on {X.shape[1]} features are over the limit of {MAX_WEIGHTS:,} weights.")
        first = BinaryRBM if holds_probabilities(np.asarray(X)) else GaussianRBM
        return [first.blank(*sizes[0]), *(BinaryRBM.blank(*size) for size in sizes[1:])]

    def _pretrain(self, X: np.ndarray, seed: int, folder: Checkpoint) -> None:
        shapes = self._layer_shapes(X)
        self.mean_, self.scale_ = np.zeros(X.shape[1]), np.ones(X.shape[1])
        if isinstance(shapes[0], GaussianRBM):
            self.mean_, self.scale_ = (each.numpy() for each in mean_and_scale(ArrayRows(X, Tensor.double)))
        self.rbms_: list[RBM] = []
        self.pretraining_ = []
        with self._layer_samplers("pcd", shapes, self._pretraining_updates(None)) as samplers:
            for number, (sampler, shape) in enumerate(zip(samplers, shapes, strict=False), 1):
                X = self.rbms_[-1].transform(X) if self.rbms_ else self._rows(X).map(lambda rows: rows).numpy()
                visible = "binary" if isinstance(shape, BinaryRBM) else "gaussian"
                rbm = RBM(
                    shape.n_hidden,
                    visible=visible,
                    standardise=False,
                    sampler=sampler,
                    random_state=derive_seed(seed, f"layer {number}"),
                )
                n_updates = self._pretraining_updates(
                    None if isinstance(sampler, Annealer) else updates_per_epoch(len(X), rbm.batch_size)
                )
                rbm._fit(
                    rbm._validate(X, reset=True),
                    n_updates,
                    rbm.random_state,
                    folder.within(f"layer-{number}"),
                    f"layer {number}",
                )
                self.rbms_.append(rbm)
                self.pretraining_.append(describe_layer(sampler, rbm._model(), rbm.history_))

    def _first_machine(self, X: Any) -> tuple[Model, Tensor]:
        """The first layer's RBM, and a sample of what it would see of ``X``."""
        return self.rbms_[0]._model(), self._rows(self._validate(X)).survey()

    def _pretraining_updates(self, per_epoch: int | None) -> int:
        """On a chip, where every update is paid for, the size of an epoch does not count."""
        if not isinstance(self.pretrain_updates, str):
            return self.pretrain_updates
        return max(5 * (per_epoch or 0), _FEWEST_UPDATES)

    def _dropout(self) -> list[float]:
        if not isinstance(self.dropout, str):
            return [self.dropout] * (len(self._sizes) - 1)
        return [
            0.0 if size < _WIDE else 0.3 if size >= 4 * _WIDE and not depth else 0.15
            for depth, size in enumerate(self._sizes[:-1])
        ]

    def _schedule(self, n_rows: int) -> Schedule:
        widest = max(self._sizes[:-1])
        rate = min(0.025, 1.6 / widest) if isinstance(self.learning_rate, str) else self.learning_rate
        n_weights = sum(below * above for below, above in pairwise(self._sizes))
        n_updates = self.max_epochs * max(updates_per_epoch(n_rows, self.batch_size), 10)
        return Schedule(
            n_updates, self.batch_size, rate, self.weight_decay, n_shards=1 + (n_weights > _SHARDED_WEIGHTS)
        )

    def _scores(self, X: np.ndarray) -> np.ndarray:
        if not len(X):
            return np.empty((0, len(self.classes_)))
        # In double precision, so that a row's result does not depend on its batch beyond rounding there.
        return self._rows(X, torch.float64).map(torch.no_grad()(self.network_.forward)).numpy()

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "blend_")
        return self._scores(self._validate(X)) * self.blend_

    def _export(self) -> tuple[Tensors, dict[str, Any]]:
        stack = {f"rbm{depth}": rbm._export()[0] for depth, rbm in enumerate(self.rbms_)}
        tensors = nest(network=self.network_.state_dict(), **stack)
        tensors |= {"mean": torch.tensor(self.mean_), "scale": torch.tensor(self.scale_)}
        return tensors, {**self._export_shared(), "rbms": [[rbm.visible, rbm.random_state] for rbm in self.rbms_]}

    def _restore(self, tensors: Tensors, fitted: dict[str, Any]) -> None:
        self._restore_shared(fitted)
        self.mean_, self.scale_ = tensors["mean"].numpy(), tensors["scale"].numpy()
        self.network_ = DenseNet(self._sizes, self.activation)
        self.network_.load_state_dict(unnest(tensors, "network"))
        self.rbms_ = []
        for depth, (visible, seed) in enumerate(fitted["rbms"]):
            sampler = self.pretraining_[depth]["sampler"] if self.sampler == "auto" else self.sampler
            rbm = RBM(self._sizes[depth + 1], visible=visible, standardise=False, sampler=sampler, random_state=seed)
            rbm.n_features_in_ = self._sizes[depth]
            rbm._restore(unnest(tensors, f"rbm{depth}"), {"visible_": visible})
            self.rbms_.append(rbm)


@dataclass
class _RowTask:
    rows: ArrayRows
    labels: np.ndarray
    held: ArrayRows
    held_labels: np.ndarray
    dropout: list[float]

    def __post_init__(self) -> None:
        self.n_rows = len(self.labels)

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        logits = network(self.rows[shard.rows], self.dropout, shard.rng)
        return functional.cross_entropy(logits, torch.from_numpy(self.labels[shard.rows]))

    def validation_loss(self, network: nn.Module) -> float | None:
        if not len(self.held):
            return None
        return calibrated_loss(self.held.map(torch.no_grad()(network.forward)).numpy(), self.held_labels)
