"""Checking that a stored model is one that the commands can predict with."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from coldbelief.errors import InputError
from coldbelief.estimators.loading import load
from coldbelief.estimators.protocols import Classifier, ImageModel, Predictor
from coldbelief.estimators.stack import Stack
from coldbelief.labels import background_class


def load_predictor(run: str | Path, trained_mpp: float | None, background: str | None = "auto") -> Predictor:
    """Load a model for a command. Give an image model the scale that it lacks, and any other ``background``."""
    estimator = load(run)
    if not isinstance(estimator, Stack):
        raise InputError(f"{run} holds a {type(estimator).__name__}, which predicts neither classes nor survival.")
    model = cast(Predictor, estimator)
    image_format = model.needs_.image_format
    if image_format is None and model.needs_.features is None and model.needs_.tile_width is None:
        raise InputError(f"{run} was fitted without column names, so a table cannot be matched to it.")
    if trained_mpp is not None:
        if image_format is None or image_format.native is None or image_format.microns is not None:
            raise InputError(f"--trained-mpp is for an image model that does not know its scale, and {run} is not one.")
        cast(ImageModel, model).image_format_ = replace(image_format, microns=image_format.native * trained_mpp)
    if background != "auto":
        _change_background(model, background, run)
    return model


def _change_background(model: Predictor, background: str | None, run: str | Path) -> None:
    if model.task != "diagnosis" or model.needs_.features is not None:
        raise InputError(f"--background is for a model that classifies images or slides, and {run} is not one.")
    classifier = cast(Classifier, model)
    chosen = background_class(classifier.classes_.tolist(), asked=background)
    if model.needs_.pools_images and chosen != classifier.background_:
        raise InputError(f"{run} learned from whole slides with its own background. Train again to change that.")
    classifier.background_ = chosen
