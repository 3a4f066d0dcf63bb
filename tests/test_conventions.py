"""scikit-learn's checks, and the protocols that the commands rely on.

The checks make rows of numbers and class labels. For the models that take something else, a thin subclass turns
each row into an image or each label into a survival outcome.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.model_selection import cross_val_score
from sklearn.utils import check_array, estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.metaestimators import available_if

import coldbelief
from coldbelief import NBMF, RBM, BoltzmannMachine, ConvDBNClassifier, DBNClassifier, DBNSurvival, TileDBN
from coldbelief.estimators.protocols import Classifier, ImageModel, SurvivalModel
from coldbelief.samplers import Annealer

BRIEF = {"sampler": "none", "max_epochs": 1}


def outcomes(y):
    return np.c_[2 + np.unique(np.asarray(y), return_inverse=True)[1].ravel(), np.ones(len(np.asarray(y)))]


def images(X):
    return np.tanh(check_array(X, dtype=np.float32) / 4)[:, None, :]


class SurvivalOfLabels(DBNSurvival):
    def fit(self, X, y):
        return super().fit(X, None if y is None else outcomes(y))

    def score(self, X, y):
        return super().score(X, outcomes(y))


class ConvOfRows(ConvDBNClassifier):
    def fit(self, X, y):
        return super().fit(images(X), y)

    def examine(self, X):
        return super().examine(images(X))

    def transform(self, X):
        return super().transform(images(X))


class TilesOfRows(TileDBN):
    def fit(self, X, y):
        return super().fit(images(X), y if is_classifier(self) else outcomes(y))

    @available_if(lambda model: not is_classifier(model))
    def forecast(self, X, times, covariates=None):
        return super().forecast(images(X), times)

    @available_if(is_classifier)
    def examine(self, X):
        return super().examine(images(X))

    def transform(self, X):
        return super().transform(images(X))

    def score(self, X, y):
        return super().score(X, y if is_classifier(self) else outcomes(y))


@parametrize_with_checks(
    [
        RBM(4, n_iter=3),
        BoltzmannMachine(n_iter=3),
        DBNClassifier((16,), pretrain_updates=5, max_epochs=6),
        NBMF(2, sampler=Annealer("dw2x"), n_reads=4, max_iter=3),
        SurvivalOfLabels((4,), **BRIEF),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


# The others are about a table's columns, sparse matrices, or the accuracy on points in a plane.
CHECKS_FOR_IMAGES = """
    check_estimator_cloneable check_estimator_repr check_estimator_tags_renamed check_valid_tag_types check_mixin_order
    check_no_attributes_set_in_init check_parameters_default_constructible check_get_params_invariance check_set_params
    check_do_not_raise_errors_in_init_or_set_params check_estimators_unfitted check_estimators_fit_returns_self
    check_estimators_overwrite_params check_dont_overwrite_parameters check_dict_unchanged check_fit_check_is_fitted
    check_fit_score_takes_y check_fit_idempotent check_estimators_pickle check_pipeline_consistency
    check_readonly_memmap_input check_methods_subset_invariance check_methods_sample_order_invariance
"""
IMAGE_MODELS = {
    "conv": ConvOfRows((4,), **BRIEF),
    "tile classifier": TilesOfRows(DBNClassifier((4,), **BRIEF), n_filters=(4,), sampler="none"),
    "tile survival": TilesOfRows(DBNSurvival((4,), **BRIEF), n_filters=(4,), sampler="none"),
}


@pytest.mark.parametrize("check", CHECKS_FOR_IMAGES.split())
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_scikit_learns_checks_that_apply_to_images(name, check):
    getattr(estimator_checks, check)(name, IMAGE_MODELS[name])


def test_a_tile_model_is_of_its_heads_kind_and_scores_as_that(rng):
    X = rng.random((24, 8, 8)) * np.tile([0.3, 1], 12)[:, None, None]
    classifier = TileDBN(DBNClassifier((4,), sampler="none", max_epochs=5), n_filters=(4,), sampler="none")
    survival = TileDBN(DBNSurvival((4,), **BRIEF), n_filters=(4,), sampler="none")
    assert is_classifier(classifier) and not is_classifier(survival) and not hasattr(survival, "predict_proba")
    assert cross_val_score(classifier.set_params(random_state=0), X, np.arange(24) % 2, cv=2).min() == 1
    y = outcomes(np.arange(24) % 2)
    assert survival.set_params(random_state=0).fit(X, y).score(X, y) == 1


def members_of(protocol):
    return {name for base in protocol.__mro__[:-3] for name in vars(base) if not name.startswith("_")}


def test_every_network_has_all_of_its_protocols(rng):
    X, y = rng.random((12, 4)), np.arange(12) % 2
    for model, protocols in [
        (DBNClassifier((4,), **BRIEF), [Classifier]),
        (SurvivalOfLabels((4,), **BRIEF), [SurvivalModel]),
        (IMAGE_MODELS["conv"], [Classifier, ImageModel]),
        (IMAGE_MODELS["tile classifier"], [Classifier, ImageModel]),
        (IMAGE_MODELS["tile survival"], [SurvivalModel, ImageModel]),
    ]:
        wanted = set().union(*map(members_of, protocols))
        fitted = clone(model).fit(X, y)
        assert {"needs_", "save"} < wanted and not [name for name in wanted if not hasattr(fitted, name)]


def test_no_folder_holds_more_than_eighteen_modules():
    sizes = Counter(path.parent for path in Path(coldbelief.__file__).parent.rglob("*.py"))
    assert max(sizes.values()) <= 18
