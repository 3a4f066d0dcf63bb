"""What the estimators share: seeds, checkpoints and saving."""

import hashlib
import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from coldbelief import __version__
from coldbelief.estimators.constraints import check_settings
from coldbelief.learning.checkpoint import Checkpoint, Tensors, write_tensors
from coldbelief.samplers import Sampler
from coldbelief.samplers.names import to_json

FORMAT_VERSION = 2


class Estimator(BaseEstimator, ABC):
    random_state: Any
    _parameter_constraints: ClassVar[dict[str, Any]]
    # Settings that pre-training does not depend on. Fits that differ only in these may share a checkpoint folder.
    _LATER_SETTINGS: ClassVar[tuple[str, ...]] = ()

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, from which `coldbelief.load` restores the fitted estimator."""
        check_is_fitted(self)
        write_tensors(Path(path), *self._contents())

    def digest(self) -> str:
        """Hash everything that `save` would write."""
        tensors, metadata = self._contents()
        digest = hashlib.sha256(repr(metadata).encode())
        for name in sorted(tensors):
            digest.update(tensors[name].cpu().numpy().tobytes())
        return digest.hexdigest()

    def checkpoint_for(self, folder: Path | None, *data: Any) -> Checkpoint:
        """Return a folder for results that belong to this estimator's settings and to these arrays."""
        return self._seed_and_checkpoint(folder, *data)[1]

    def _check_settings(self) -> None:
        check_settings(self, self._parameter_constraints)

    def _contents(self) -> tuple[Tensors, dict[str, str]]:
        tensors, learned = self._describe()
        own_class = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("coldbelief."))
        description = {"format": FORMAT_VERSION, "version": __version__, "estimator": own_class.__name__}
        description |= {"settings": self._settings(), **learned}
        return tensors, {"coldbelief": json.dumps(description, default=_plain)}

    def _describe(self) -> tuple[Tensors, dict[str, Any]]:
        tensors, fitted = self._export()
        n_features, names = (getattr(self, name, None) for name in ("n_features_in_", "feature_names_in_"))
        return tensors, {"fitted": fitted, "n_features": n_features, "feature_names": names}

    def _revive(self, tensors: Tensors, description: dict[str, Any]) -> Self:
        """The reverse of `_describe`."""
        if description["n_features"] is not None:
            self.n_features_in_ = description["n_features"]
        if description["feature_names"] is not None:
            self.feature_names_in_ = np.array(description["feature_names"], object)
        self._restore(tensors, description["fitted"])
        return self

    @abstractmethod
    def _export(self) -> tuple[Tensors, dict[str, Any]]:
        """What fitting learned: tensors, and values that JSON can hold."""

    @abstractmethod
    def _restore(self, tensors: Tensors, fitted: dict[str, Any]) -> None: ...

    def _forget(self) -> None:
        """Drop what was learned, so that a fit that fails cannot leave a mixture of two models."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("__")]:
            delattr(self, name)

    def _settings(self) -> dict[str, Any]:
        settings = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = None
        return {name: to_json(value) if isinstance(value, Sampler) else value for name, value in settings.items()}

    def _seed_and_checkpoint(self, folder: str | Path | None, *data: Any) -> tuple[int, Checkpoint]:
        """The seed of this fit, and a checkpoint folder that belongs to these settings and arrays.

        An unseeded fit that resumes takes up the seed that it began with.
        """
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if folder is None:
            return seed, Checkpoint()
        settings = {name: value for name, value in self._settings().items() if name not in self._LATER_SETTINGS}
        digest = hashlib.sha256(json.dumps([__version__, settings], default=_plain).encode())
        for array in data:
            digest.update(repr(np.shape(array)).encode())
            digest.update(np.ascontiguousarray(array).data)
        checkpoint = Checkpoint(Path(folder), digest.hexdigest())
        start = checkpoint.within("start")
        # A fit that was refused before it learned anything must not stand in the way of the corrected one.
        files = (path for depth in ("*", "*/*") for path in Path(folder).glob(f"{depth}.safetensors"))
        if any(path.stem != "start" for path in files) and (saved := start.load()):
            return int(saved["seed"]), checkpoint
        start.save({"seed": torch.tensor(seed)})
        return seed, checkpoint


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved in a model file.")
