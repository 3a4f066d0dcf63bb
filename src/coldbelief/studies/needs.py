"""What a trained model needs of new data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from coldbelief.data.columns import listed
from coldbelief.data.dataset import Needs
from coldbelief.errors import InputError
from coldbelief.studies.predictions import head_of, is_survival


def needs_of(model: Any) -> Needs:
    kinds = head_of(model).covariates_.kinds if is_survival(model) else None
    if not hasattr(model, "image_format_"):
        return Needs([name for name in model.feature_names_in_ if name not in (kinds or {})], kinds)
    window, spacing = getattr(model, "window", None), getattr(model, "spacing", None)
    return Needs(None, kinds, (window, spacing, model.image_format_.native) if window and spacing else None)


def ready_to_predict(model: Any, run: str | Path, trained_mpp: float | None) -> None:
    """Refuse a model that no command can use, and give an image model the scale that it lacks."""
    if not (hasattr(model, "classes_") or is_survival(model)):
        raise InputError(f"{run} holds a {type(model).__name__}, which predicts neither classes nor survival.")
    image_format = getattr(model, "image_format_", None)
    if image_format is None and not hasattr(model, "feature_names_in_"):
        raise InputError(f"{run} was fitted without column names, so a table cannot be matched to it.")
    if trained_mpp is not None:
        if image_format is None or image_format.microns is not None:
            raise InputError(f"--trained-mpp is for an image model that does not know its scale, and {run} is not one.")
        model.image_format_ = replace(image_format, microns=image_format.native * trained_mpp)


def covariate_cautions(model: Any, covariates: pd.DataFrame | None) -> list[str]:
    unknown = {} if covariates is None else head_of(model).covariates_.unknown_levels(covariates)
    return [
        f"{name!r} holds {listed(texts)}, which the model does not know and treats as a gap."
        for name, texts in unknown.items()
    ]


def time_cautions(model: Any, horizons: Sequence[float], follow_up: float | None = None) -> Iterator[str]:
    last = head_of(model).times_[-1]
    if beyond := [f"{horizon:g}" for horizon in horizons if horizon > last]:
        yield f"Events ended at {last:g} in training, so survival at {', '.join(beyond)} repeats that at its end."
    if follow_up is not None and not last / 8 < follow_up < 8 * last:
        yield f"Follow-up ends at {follow_up:g} here, and events at {last:g} in training. Is the unit the same?"
