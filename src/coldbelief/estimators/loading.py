"""Reading a model file. It holds tensors and JSON, and never code."""

import inspect
import json
from pathlib import Path
from typing import Any

import coldbelief
from coldbelief.errors import InputError
from coldbelief.estimators.base import FORMAT_VERSION, Estimator
from coldbelief.learning.checkpoint import Tensors, read_tensors
from coldbelief.samplers.names import from_json

MODEL_FILE = "model.safetensors"
MAX_BYTES = 8_000_000_000


def load(path: str | Path) -> Estimator:
    """Restore the fitted estimator in a file that ``save`` wrote, or in a run folder."""
    path = Path(path)
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise InputError(f"{path} has no {MODEL_FILE}. Name a folder that train, or crossval --refit, wrote.")
        path /= MODEL_FILE
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit for a model file, {MAX_BYTES:,} bytes.")

    def refuse_newer(metadata: dict[str, str]) -> None:
        if (description := json.loads(metadata["coldbelief"]))["format"] > FORMAT_VERSION:
            raise InputError(f"{path} was saved by a newer coldbelief ({description['version']}). Upgrade to open it.")

    with read_tensors(path, "model", refuse_newer) as (tensors, metadata):
        description = json.loads(metadata["coldbelief"])
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError(f"{path} is damaged: it holds values that are not finite.")
        if description["format"] == 1:
            tensors = _from_format_1(tensors, description)
        return _unfitted(path, description)._revive(tensors, description)


def _unfitted(path: Path, description: dict[str, Any]) -> Estimator:
    kind = getattr(coldbelief, description["estimator"], None)
    if not (isinstance(kind, type) and issubclass(kind, Estimator)):
        raise InputError(f"{path} holds a {description['estimator']}, which this coldbelief does not have.")
    settings = {name: tuple(each) if isinstance(each, list) else each for name, each in description["settings"].items()}
    if unknown := sorted(settings.keys() - inspect.signature(kind).parameters.keys()):
        raise InputError(f"{path} has the setting {unknown[0]!r}, from a newer coldbelief. Upgrade to open it.")
    if "sampler" in settings:
        settings["sampler"] = from_json(settings["sampler"])
    if "head" in settings:
        settings["head"] = _unfitted(path, description["settings"]["head"])
    estimator = kind(**settings)
    estimator._check_settings()
    return estimator


def _from_format_1(tensors: Tensors, description: dict[str, Any]) -> Tensors:
    """Name the kind of an image classifier's scorer, which format 1 left to be inferred from its tensors."""
    if description["estimator"] != "ConvDBNClassifier":
        return tensors
    uses_raw_colour = tensors.pop("colour_share") == 1
    if "readout.weights" not in tensors:
        kind = "position"
    elif "colour_readout.weights" not in tensors:
        kind = "texture"
    else:
        kind = "raw colour" if uses_raw_colour else "second look"
    description["fitted"]["scorer"] = kind
    if kind == "second look":
        return tensors
    if kind == "raw colour":
        tensors |= {f"readout.{name}": tensors[f"colour_readout.{name}"] for name in ("weights", "bias")}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(("palettes.", "colour_readout."))}
