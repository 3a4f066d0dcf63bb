"""Reading a model file. It holds tensors and JSON, and never code."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import coldbelief
from coldbelief.errors import InputError
from coldbelief.estimators.base import FORMAT_VERSION, Estimator
from coldbelief.learning.checkpoint import read_tensors
from coldbelief.samplers.names import from_json

MODEL_FILE = "model.safetensors"


def load(path: str | Path) -> Any:
    """The fitted estimator in a file that ``save`` wrote, or in a run folder."""
    path = Path(path)
    if path.is_dir():
        path /= MODEL_FILE
    with read_tensors(path, "model") as (tensors, metadata):
        description = json.loads(metadata["coldbelief"])
        if description["format"] > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a newer coldbelief ({description['version']}). Upgrade to open it.")
        kind = getattr(coldbelief, description["estimator"], None)
        if not (isinstance(kind, type) and issubclass(kind, Estimator)):
            raise InputError(f"{path} holds a {description['estimator']}, which this coldbelief does not have.")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"{path} is damaged: it holds values that are not finite.")
        settings = {
            name: from_json(value) if name == "sampler" else tuple(value) if isinstance(value, list) else value
            for name, value in description["settings"].items()
        }
        estimator = kind(**settings)
        if description["n_features"] is not None:
            estimator.n_features_in_ = description["n_features"]
        if description["feature_names"] is not None:
            estimator.feature_names_in_ = np.array(description["feature_names"], object)
        estimator._restore(tensors, description["fitted"])
        return estimator
