"""Checking that a stored model is one that the commands can predict with."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from coldbelief.errors import InputError
from coldbelief.estimators.loading import load
from coldbelief.estimators.protocols import ImageModel, Predictor
from coldbelief.estimators.stack import Stack


def load_predictor(run: str | Path, trained_mpp: float | None) -> Predictor:
    """Load a model for a command, and give an image model the scale that it lacks."""
    estimator = load(run)
    if not isinstance(estimator, Stack):
        raise InputError(f"{run} holds a {type(estimator).__name__}, which predicts neither classes nor survival.")
    model = cast(Predictor, estimator)
    image_format = model.needs_.image_format
    if image_format is None and model.needs_.features is None:
        raise InputError(f"{run} was fitted without column names, so a table cannot be matched to it.")
    if trained_mpp is not None:
        if image_format is None or image_format.native is None or image_format.microns is not None:
            raise InputError(f"--trained-mpp is for an image model that does not know its scale, and {run} is not one.")
        cast(ImageModel, model).image_format_ = replace(image_format, microns=image_format.native * trained_mpp)
    return model
