"""Reading a model file. It holds tensors and JSON, and never code."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch

import coldbelief
from coldbelief.errors import InputError
from coldbelief.estimators.base import FORMAT_VERSION, Estimator
from coldbelief.imaging.encoders.backbone import FIRST_TOKEN
from coldbelief.labels import background_class, positive_class
from coldbelief.learning.checkpoint import Tensors, nest, read_tensors, unnest
from coldbelief.samplers.names import from_json

MODEL_FILE = "model.safetensors"
MAX_BYTES = 8_000_000_000
# What made a class the negative one in format 1.
_FORMAT_1_NEGATIVE = re.compile(
    r"(?<![a-z])(benign|normal|healthy|negative|neg|control|low|not?|n|false)(?![a-z])|^non(?!.?small)|^(0|-1)$",
    re.IGNORECASE,
)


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
    """Lay out a model of format 1 as format 2 does, and change its description to match."""
    if description["estimator"] == "DBNSurvival":
        return _survival_from_format_1(tensors, description["fitted"])
    if description["estimator"] not in ("ConvDBNClassifier", "TileDBN"):
        return tensors
    fitted = description["fitted"]
    fitted["alarm_levels"] = None
    prefix = "familiarity." if description["estimator"] == "ConvDBNClassifier" else "familiarity/"
    region = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    if not region["scale"].any():
        region = {}  # it had no validation data to set a limit on
    familiarity = {f"familiarity/laboratories/0/signature/{name}": tensor for name, tensor in region.items()}
    if description["estimator"] == "ConvDBNClassifier":
        return _image_classifier_from_format_1(tensors, fitted, description["settings"]["positive"]) | familiarity
    fitted["n_unjudged"] = 0
    if fitted["encoder"]:
        fitted["encoder"]["pooling"] = FIRST_TOKEN
    if description["settings"]["head"]["estimator"] == "DBNSurvival":
        head = _survival_from_format_1(unnest(tensors, "head"), fitted["head"]["fitted"])
        tensors = {name: each for name, each in tensors.items() if not name.startswith("head/")} | nest(head=head)
    # A model of bags learned its background. Any other lets go of one that a word within its name had chosen.
    if not fitted["reader"]["by_slide"] and _FORMAT_1_NEGATIVE.search(str(fitted["background"])):
        fitted["background"] = background_class(fitted["head"]["fitted"]["classes"]["values"])
    return tensors | familiarity


def _survival_from_format_1(tensors: Tensors, fitted: dict[str, Any]) -> Tensors:
    """Fold the five regressions and their weight in the blend into one."""
    network_weight, linear_weight = tensors["blend_"].tolist()
    figures = [network_weight, fitted["feature_centre_"], fitted["feature_spread_"]]
    score = {
        "linear": linear_weight * tensors["linear_"].mean(1),
        "figures": torch.tensor(figures, dtype=torch.float64),
    }
    return tensors | nest(score=score | nest(networks=unnest(tensors, "network")))


def _image_classifier_from_format_1(tensors: Tensors, fitted: dict[str, Any], asked_positive: Any) -> Tensors:
    classes = fitted["classes"]["values"]
    fitted["background"] = background_class(classes, asked_positive)
    fitted["positive"] = positive_class(classes, asked_positive)
    if fitted["threshold"] is not None and asked_positive is None:
        # The threshold belongs to the class that was positive then.
        is_negative = [bool(_FORMAT_1_NEGATIVE.search(str(name))) for name in classes]
        fitted["positive"] = classes[0] if is_negative == [False, True] else classes[1]

    own = {"pretrained_filters": tensors.pop("pretrained_filters"), "ignores_glass": torch.tensor(False)}
    own["blend"] = torch.tensor(fitted["blend"], dtype=torch.float64)
    raw_weight = tensors.pop("colour_share")
    if "readout.weights" not in tensors:
        fitted["scorer"] = "position"
    elif "colour_readout.weights" not in tensors:
        fitted["scorer"] = "texture"
    else:
        fitted["scorer"] = "raw colour" if raw_weight == 1 else "second look"
    if fitted["scorer"] == "second look":
        return own | nest(weights={**tensors, "raw_weight": raw_weight})
    if fitted["scorer"] == "raw colour":
        tensors |= {f"readout.{name}": tensors[f"colour_readout.{name}"] for name in ("weights", "bias")}
    unused = ("palettes.", "colour_readout.")
    return own | nest(weights={name: tensor for name, tensor in tensors.items() if not name.startswith(unused)})
