"""What the estimators of single Boltzmann machines share: training, sampling and likelihood."""

import json
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from coldbelief.devices import device_for
from coldbelief.errors import InputError
from coldbelief.estimators.base import Estimator
from coldbelief.estimators.constraints import Interval, StrOptions
from coldbelief.estimators.scores import RowScores, Score
from coldbelief.kernels import kernel_device
from coldbelief.learning.batches import stream, updates_per_epoch
from coldbelief.learning.checkpoint import Checkpoint, Tensors, nest, unnest
from coldbelief.learning.pretrain import Learner, Rule, pretrain
from coldbelief.learning.rows import CHUNK, NUMBERS, ArrayRows, as_table
from coldbelief.learning.threads import reproducible_threads
from coldbelief.models import Model
from coldbelief.samplers import Sampler, partition
from coldbelief.samplers.annealer import announce
from coldbelief.samplers.base import MIN_PARTICLES
from coldbelief.samplers.names import opened, sampler_for, to_json

_AUTO_EPOCHS, _AUTO_UPDATES = 10, 1000
_FEWEST_ROWS_TO_SCALE = 8


class Machine(Estimator):
    """Subclasses keep their parameters as public arrays, which users may read and also replace."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "learning_rate": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "n_iter": [Interval(Integral, 0, None, closed="left"), StrOptions({"auto"})],
        "sampler": [Sampler, str, None],
        "momentum": [Interval(Real, 0, 1, closed="left")],
        "weight_decay": [Interval(Real, 0, None, closed="left")],
        "random_state": ["random_state"],
    }
    _PARAMETERS: ClassVar[tuple[str, ...]]
    # What the model file holds, as tensors and as JSON.
    _ARRAYS: ClassVar[tuple[str, ...]]
    _VALUES: ClassVar[tuple[str, ...]] = ("learning_rate_", "n_iter_", "history_", "_state_owner")

    learning_rate: Any
    batch_size: int
    n_iter: Any
    sampler: Any
    momentum: float
    weight_decay: float

    @abstractmethod
    def _start(self, X: Any, rng: np.random.Generator) -> Model:
        """Learn any scaling from the first data, and return a model to train."""

    @abstractmethod
    def _rate_for(self, model: Model, sample: Tensor) -> float: ...

    @abstractmethod
    def _model_of(self, parameters: tuple[Tensor, ...]) -> Model: ...

    @abstractmethod
    def _check_values(self, X: Any) -> None:
        """Refuse data that the visible units cannot stand for."""

    def _to_units(self, rows: Tensor) -> Tensor:
        return rows

    def _from_units(self, visible: Tensor) -> np.ndarray:
        return visible.numpy().astype(bool)

    def _rule(self, decay: bool) -> Rule:
        rate = self.learning_rate_ if self.learning_rate == "auto" else self.learning_rate
        return Rule(rate, self.momentum, self.weight_decay, decay=decay, yields=self.learning_rate == "auto")

    def fit(self, X: Any, y: Any = None, *, checkpoint: str | Path | None = None) -> Self:
        """Train from scratch. With a ``checkpoint`` folder, the same call resumes and ends with the same model."""
        self._check_settings()
        self._forget()
        X = self._validate(X, reset=True)
        per_epoch = updates_per_epoch(X.shape[0], self.batch_size)
        n_epochs = max(_AUTO_EPOCHS, -(-_AUTO_UPDATES // per_epoch)) if self.n_iter == "auto" else self.n_iter
        arrays = (X.data, X.indices, X.indptr) if sparse.issparse(X) else (X,)
        seed, folder = self._seed_and_checkpoint(checkpoint, *arrays)
        self._fit(X, n_epochs * per_epoch, seed, folder.within("pre-training"), None)
        self.n_iter_ = n_epochs
        return self

    def _fit(self, X: Any, n_updates: int, seed: int, checkpoint: Checkpoint, layer: str | None) -> None:
        with reproducible_threads():
            model = self._start(X, stream(seed, "start"))
            self.learning_rate_ = self._rate_for(model, self._rows(X).survey())
            self._train(X, Learner(model), self._rule(decay=True), n_updates, seed, checkpoint, layer)
        self._reset_random()

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One pass over ``X`` in batches of ``batch_size``, at a constant rate, going on from earlier calls."""
        self._check_settings()
        first = not self.__sklearn_is_fitted__()
        X = self._validate(X, reset=first)
        seed = int(self._random().integers(2**31))
        with reproducible_threads():
            model = self._start(X, stream(seed, "start")) if first else self._model().to(torch.float32)
            if not hasattr(self, "learning_rate_"):
                self.learning_rate_ = self._rate_for(model, self._rows(X).survey())
            if first and hasattr(self, "scale_") and X.shape[0] < _FEWEST_ROWS_TO_SCALE:
                self._forget()
                raise InputError(
                    f"The first call sets each feature's scale, so it needs at least {_FEWEST_ROWS_TO_SCALE} rows. "
                    "Or scale the data yourself, and pass standardise=False."
                )
            learner = Learner(model).restored({} if first else getattr(self, "_training_state", {}))
            n_updates = updates_per_epoch(X.shape[0], self.batch_size)
            self._train(X, learner, self._rule(decay=False), n_updates, seed, Checkpoint(), None)
        return self

    def gibbs(self, v: Any, n_steps: int = 1) -> np.ndarray:
        """The visible units after ``n_steps`` Gibbs steps from ``v``, of shape (chains, features) or (features,)."""
        snapshot = self._snapshot()
        values = v.toarray() if sparse.issparse(v) else np.asarray(v)
        if values.dtype not in NUMBERS:
            values = check_array(values, ensure_2d=False).astype(float)
        if not isinstance(n_steps, Integral) or n_steps < 1:
            raise InputError(f"n_steps must be a whole number of at least 1, not {n_steps!r}.")
        if values.ndim not in (1, 2) or values.shape[-1] != self._n_visible or not values.size:
            raise InputError(f"v has shape {values.shape}, but the model has {self._n_visible} visible units.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError("v contains NaN or infinity.")
        rows = torch.from_numpy(np.array(values, ndmin=2, order="C"))
        model = snapshot.on(kernel_device(len(rows) * int(n_steps) * snapshot.model.sweep_work))
        visible = model.gibbs(self._to_units(rows).to(model.device), int(n_steps), self._random())
        return self._from_units(visible.cpu()).reshape(values.shape)

    def sample(self, n_samples: int = 1) -> np.ndarray:
        """Rows drawn from the model: by `Exact` or `Annealer` if that is the sampler, else by a long bridge."""
        return self._from_units(self._draw(self._model(), n_samples))

    def log_partition(
        self, method: partition.Method = "auto", *, n_chains: int = 128, n_steps: int | None = None
    ) -> Score:
        """log Z, as a float that also has ``exact``, ``error`` and ``method``.

        ``"auto"`` is exact where that takes about a second, and AIS otherwise. ``"exact"`` enumerates up to 36
        units. ``"ais"`` tends to fall below the truth and ``"reverse_ais"`` above it.
        """
        return self._log_partition(method, n_chains, n_steps, None)

    def log_likelihood(
        self, X: Any, method: partition.Method = "auto", *, n_chains: int = 128, n_steps: int | None = None
    ) -> RowScores:
        """The log probability of each row in nats, as an array that also has ``exact``, ``error`` and ``method``.

        Methods are those of `log_partition`, so ``"ais"`` tends to flatter and ``"reverse_ais"`` to understate.
        """
        model = self._model().to(torch.float64)
        X = self._validate(X, reset=False)
        self._check_values(X)
        log_z = self._log_partition(
            method, n_chains, n_steps, self._rows(X).survey() if method == "reverse_ais" else None
        )
        free_energy = map_rows(ArrayRows(X, lambda rows: self._to_units(rows.double())), model, type(model).free_energy)
        return RowScores(-free_energy.numpy() - log_z - self._log_volume, log_z.error, log_z.method)

    def score(self, X: Any, y: Any = None) -> Score:
        """The mean of `log_likelihood`."""
        scores = self.log_likelihood(X)
        return Score(float(scores.mean()), scores.error or 0.0, scores.method)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._PARAMETERS[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_kept"}

    @property
    def _n_visible(self) -> int:
        return len(getattr(self, self._PARAMETERS[1]))

    @property
    def _log_volume(self) -> float:
        """What `_to_units` takes off a row's log density."""
        return 0.0

    def _validate(self, X: Any, reset: bool) -> Any:
        X = validate_data(self, as_table(X), accept_sparse="csr", dtype=NUMBERS, reset=reset)
        if not reset and X.shape[1] != self._n_visible:
            raise InputError(f"X has {X.shape[1]} features, but the model has {self._n_visible} visible units.")
        return X

    def _rows(self, X: Any) -> ArrayRows:
        return ArrayRows(X, lambda rows: self._to_units(rows).float())

    def _model(self) -> Model:
        """A view of the public arrays."""
        check_is_fitted(self)
        arrays = [np.asarray(getattr(self, name)) for name in self._PARAMETERS]
        dtype = np.float32 if arrays[0].dtype == np.float32 else np.float64
        return self._model_of(tuple(torch.from_numpy(np.require(array, dtype, ["C", "W"])) for array in arrays))

    def _snapshot(self) -> "_Snapshot":
        """The same model with what has been worked out for it, for as long as the public arrays stay the same."""
        kept: _Snapshot | None = getattr(self, "_kept", None)
        if kept is None or not all(
            map(np.array_equal, kept.arrays, (getattr(self, name) for name in self._PARAMETERS))
        ):
            copies = tuple(parameter.clone() for parameter in self._model().parameters)
            if not all(copy.isfinite().all() for copy in copies):
                raise InputError("The model's parameters contain NaN or infinity.")
            self._kept = kept = _Snapshot([copy.numpy() for copy in copies], self._model_of(copies), {}, {})
        return kept

    def _reset_random(self) -> None:
        self.random_state_ = check_random_state(self.random_state)
        self._seed = int(self.random_state_.randint(2**31 - 1))
        self._generator = stream(self._seed, "draws")

    def _random(self) -> np.random.Generator:
        if not hasattr(self, "_generator"):
            self._reset_random()
        return self._generator

    def _sampler(self, model: Model) -> Sampler:
        return sampler_for(self.sampler or "pcd", model)

    def _train(
        self, X: Any, learner: Learner, rule: Rule, n_updates: int, seed: int, checkpoint: Checkpoint, layer: str | None
    ) -> None:
        self._check_values(X)
        with opened(self.sampler), self._reporting(updates_per_epoch(X.shape[0], self.batch_size)):
            sampler = self._sampler(learner.model)
            owner = json.dumps(to_json(sampler), default=str)
            if getattr(self, "_state_owner", None) != owner:
                learner = learner._replace(sampler_state={})
            if not learner.n_updates:
                announce([(sampler, learner.model, n_updates)])
            learner, self.history_ = pretrain(
                learner, self._rows(X), sampler, rule, n_updates=n_updates, batch_size=self.batch_size, seed=seed,
                layer=layer or f"the {type(self).__name__} layer", checkpoint=checkpoint,
            )  # fmt: skip
        self._state_owner = owner
        for name, parameter in zip(self._PARAMETERS, learner.model.parameters, strict=True):
            setattr(self, name, parameter.numpy().astype(np.float32 if X.dtype == np.float32 else np.float64))
        self._training_state = {
            name: part for name, part in learner.to_tensors().items() if not name.startswith("model/")
        }

    def _reporting(self, per_epoch: int) -> AbstractContextManager:
        return nullcontext()

    def _draw(self, model: Model, n_samples: int) -> Tensor:
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise InputError(f"n_samples must be a whole number of at least 1, not {n_samples!r}.")
        with reproducible_threads(), opened(self.sampler):
            sampler = self._sampler(model)
            if sampler.runs_on_gpu:
                model = model.to(kernel_device(max(int(n_samples), MIN_PARTICLES) * model.sweep_work))
            return model.draw_visible(sampler.sample(model, int(n_samples), self._random()), self._random()).cpu()

    def _log_partition(
        self, method: partition.Method, n_chains: int, n_steps: int | None, data: Tensor | None
    ) -> Score:
        self._random()  # also fixes the seed below
        snapshot, key = self._snapshot(), (method, n_chains, n_steps)
        if data is None and key in snapshot.log_partitions:
            return snapshot.log_partitions[key]
        means = unnest(getattr(self, "_training_state", {}), "means").get("0")
        with reproducible_threads():
            found = partition.log_partition(
                snapshot.model,
                stream(self._seed, method),
                method,
                n_chains=n_chains,
                n_steps=n_steps,
                means=means,
                data=data,
            )
        if data is None:
            snapshot.log_partitions[key] = Score(*found)
        return Score(*found)

    def _export(self) -> tuple[Tensors, dict[str, Any]]:
        arrays = {name: torch.tensor(np.asarray(value)) for name, value in vars(self).items() if name in self._ARRAYS}
        tensors = nest(fitted=arrays, training=getattr(self, "_training_state", {}))
        return tensors, {name: value for name, value in vars(self).items() if name in self._VALUES}

    def _restore(self, tensors: Tensors, fitted: dict[str, Any]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in unnest(tensors, "fitted").items() if name in self._ARRAYS}
        for name, value in (arrays | {name: fitted[name] for name in self._VALUES if name in fitted}).items():
            setattr(self, name, value)
        self._training_state = unnest(tensors, "training")
        self._snapshot()


class _Snapshot(NamedTuple):
    arrays: list[np.ndarray]
    model: Model
    log_partitions: dict[tuple[Any, ...], Score]
    copies: dict[torch.device, Model]

    def on(self, device: torch.device) -> Model:
        if device not in self.copies:
            self.copies[device] = self.model.to(device)
        return self.copies[device]


def map_rows(rows: ArrayRows, model: Model, function: Callable[[Any, Tensor], Tensor]) -> Tensor:
    """``function(model, chunk)`` for all the rows, on a GPU if that gains."""
    placed = model.to(device_for(min(len(rows), CHUNK) * model.parameters[0].numel()))
    return rows.map(lambda chunk: function(placed, chunk.to(placed.device)).cpu())
