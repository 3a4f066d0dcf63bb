"""The restricted Boltzmann machine."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from torch import Tensor

from coldbelief.errors import InputError
from coldbelief.estimators.constraints import Interval, StrOptions
from coldbelief.estimators.machine import Machine, map_rows
from coldbelief.estimators.scores import RowScores
from coldbelief.learning.pretrain import Rule, suitable_rate
from coldbelief.learning.rows import ArrayRows, holds_probabilities, mean_and_scale
from coldbelief.models import BinaryRBM, GaussianRBM, Model, RestrictedModel
from coldbelief.progress import listening

MAX_WEIGHTS = 250_000_000


class RBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Machine):
    """A restricted Boltzmann machine, in place of scikit-learn's ``BernoulliRBM``.

    Parameters
    ----------
    n_components : int
        Hidden units.
    learning_rate : float or "auto"
        The step for each unit of mean gradient. ``"auto"`` sets it from the data's largest variance.
    batch_size : int
    n_iter : int or "auto"
        Epochs. ``"auto"`` is 10, or as many more as make 1,000 updates.
    visible : {"auto", "binary", "gaussian"}
        ``"auto"`` is binary if all of the data lies from 0 to 1, where values are read as probabilities.
    sampler : Sampler or str, optional
        By default, ``PCD()``.
    momentum : float
        The share of the last step that is kept in the next.
    weight_decay : float
    sparsity : float, optional
        A target for each hidden unit's mean activity.
    standardise : bool
        For Gaussian units, which have unit variance: scale each feature by the training data's mean and spread.
    verbose : int
    random_state : int, RandomState or None

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
    intercept_visible_, intercept_hidden_ : ndarray
    visible_ : {"binary", "gaussian"}
    mean_, scale_ : ndarray of shape (n_features,)
        Of standardised Gaussian units. Weights act on ``(X - mean_) / scale_``.
    learning_rate_ : float
        What ``"auto"`` stands for.
    history_ : dict of lists
        The sampler's diagnostics at each update.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Machine._parameter_constraints,
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "visible": [StrOptions({"auto", "binary", "gaussian"})],
        "sparsity": [Interval(Real, 0, 1, closed="neither"), None],
        "standardise": ["boolean"],
        "verbose": ["verbose"],
    }
    _PARAMETERS = ("components_", "intercept_visible_", "intercept_hidden_")
    _ARRAYS = (*_PARAMETERS, "mean_", "scale_")
    _VALUES = (*Machine._VALUES, "visible_")

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float | str = "auto",
        batch_size: int = 128,
        n_iter: int | str = "auto",
        visible: str = "auto",
        sampler: Any = None,
        momentum: float = 0.5,
        weight_decay: float = 0.0,
        sparsity: float | None = None,
        standardise: bool = True,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.visible = visible
        self.sampler = sampler
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.sparsity = sparsity
        self.standardise = standardise
        self.verbose = verbose
        self.random_state = random_state

    @classmethod
    def from_weights(cls, components: Any, intercept_visible: Any, intercept_hidden: Any, **settings: Any) -> Self:
        """A fitted RBM with these parameters. It is binary unless ``visible="gaussian"`` is among the settings."""
        weights, visible, hidden = (np.asarray(each) for each in (components, intercept_visible, intercept_hidden))
        rbm = cls(**{**settings, "n_components": hidden.size or 1})
        rbm._check_settings()
        dtype = np.float32 if weights.dtype == np.float32 else np.float64
        rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_ = (
            np.array(each, dtype) for each in (weights, visible, hidden)
        )
        rbm.n_features_in_, rbm.visible_ = visible.size, "gaussian" if rbm._is_gaussian else "binary"
        rbm._snapshot()
        return rbm

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, of shape (rows, n_components)."""
        model = self._restricted()
        X = self._validate(X, reset=False)
        hidden = map_rows(ArrayRows(X, self._to_units), model, RestrictedModel.hidden_means).numpy()
        return hidden.astype(np.float32 if X.dtype == np.float32 else np.float64, copy=False)

    def score_samples(self, X: Any) -> RowScores:
        """The log pseudo-likelihood of each row in nats: the sum over features of log p(feature | the others).

        It is exact for models of up to 8,192 weights, and otherwise estimated from four features a row.
        Gaussian units give the log density without log Z instead, which compares rows but not models.
        """
        model = self._restricted()
        rows = ArrayRows(self._validate(X, reset=False), self._to_units)
        if not isinstance(model, BinaryRBM):
            return RowScores(-map_rows(rows, model, GaussianRBM.free_energy).numpy(), None, "unnormalised")
        exact = model.weights.numel() <= 8192 or model.n_visible <= 4
        scores = map_rows(
            rows, model, partial(BinaryRBM.pseudo_likelihood, n_features=model.n_visible if exact else 4)
        ).numpy()
        return (
            RowScores(scores.astype(float), 0.0, "exact")
            if exact
            else RowScores(scores.astype(float), None, "sampled features")
        )

    def sample(self, n_samples: int = 1, clamped: Any = None) -> np.ndarray:
        """Rows drawn from the model: by `Exact` or `Annealer` if that is the sampler, else by a long bridge.

        ``clamped`` is one row with NaN for the features to draw; the others are held at their values.
        """
        if clamped is None:
            return super().sample(n_samples)
        model, row = self._restricted(), np.array(clamped, float)
        if row.shape != (model.n_visible,) or np.isinf(row).any():
            raise InputError(f"clamped must be one row of {model.n_visible} values, with NaN for those to draw.")
        free, known = np.isnan(row), self._to_units(torch.from_numpy(np.nan_to_num(row))).to(model.dtype)
        if not self._is_gaussian and not np.isin(row[~free], (0, 1)).all():
            raise InputError("Binary units can be clamped only to 0 or 1.")
        visible = known.repeat(n_samples, 1)
        if free.any():
            hidden_bias = model.hidden_bias + model.weights[:, ~free] @ known[~free]
            rest = model.with_parameters((model.weights[:, free], model.visible_bias[free], hidden_bias))
            visible[:, free] = self._draw(rest, n_samples).to(model.dtype)
        drawn = self._from_units(visible)
        drawn[:, ~free] = row[~free]
        return drawn

    @property
    def h_samples_(self) -> np.ndarray:
        """Hidden bits of ``batch_size`` persistent chains; all zero for a sampler that keeps none."""
        n_hidden = len(self.intercept_hidden_)
        chains = getattr(self, "_training_state", {}).get("sampler/chains", torch.zeros(1, n_hidden))
        return np.resize(chains.numpy()[..., -n_hidden:].astype(self.components_.dtype), (self.batch_size, n_hidden))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    @property
    def _is_gaussian(self) -> bool:
        return getattr(self, "visible_", self.visible) == "gaussian"

    @property
    def _log_volume(self) -> float:
        return float(np.log(self.scale_).sum()) if hasattr(self, "scale_") else 0.0

    def _restricted(self) -> RestrictedModel:
        model = self._model()
        assert isinstance(model, RestrictedModel)
        return model

    def _model_of(self, parameters: tuple[Tensor, ...]) -> Model:
        return (GaussianRBM if self._is_gaussian else BinaryRBM)(*parameters)

    def _start(self, X: Any, rng: np.random.Generator) -> Model:
        if self.n_components * X.shape[1] > MAX_WEIGHTS:
            raise InputError(f"{self.n_components} x {X.shape[1]} weights are over the limit of {MAX_WEIGHTS:,}.")
        self.visible_ = self.visible if self.visible != "auto" else "binary" if holds_probabilities(X) else "gaussian"
        if self._is_gaussian and self.standardise:
            self.mean_, self.scale_ = (each.numpy() for each in mean_and_scale(ArrayRows(X, Tensor.double)))
        kind = GaussianRBM if self._is_gaussian else BinaryRBM
        return kind.initial(self._rows(X).survey().mean(0), self.n_components, rng)

    def _rate_for(self, model: Model, sample: Tensor) -> float:
        return suitable_rate(model, sample, self.batch_size)

    def _rule(self, decay: bool) -> Rule:
        return replace(super()._rule(decay), sparsity=self.sparsity)

    def _check_values(self, X: Any) -> None:
        if not self._is_gaussian and not holds_probabilities(X):
            raise InputError(
                f"Binary units need values from 0 to 1, but X runs from {X.min():.6g} to {X.max():.6g}. "
                'Rescale it, or use visible="gaussian".'
            )

    def _to_units(self, rows: Tensor) -> Tensor:
        return (
            (rows.double() - torch.tensor(self.mean_)) / torch.tensor(self.scale_) if hasattr(self, "scale_") else rows
        )

    def _from_units(self, visible: Tensor) -> np.ndarray:
        if not self._is_gaussian:
            return super()._from_units(visible)
        return visible.numpy() * self.scale_ + self.mean_ if hasattr(self, "scale_") else visible.numpy()

    @contextmanager
    def _reporting(self, per_epoch: int) -> Iterator[None]:
        if not self.verbose:
            yield
            return
        started = time.monotonic()

        def report(task: str, done: int, total: int) -> None:
            if done and done % per_epoch == 0:
                print(f"[RBM] Iteration {done // per_epoch}, time = {time.monotonic() - started:.2f}s")

        with listening(report):
            yield

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
