from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from scipy.optimize import approx_fprime
from scipy.stats import rankdata
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from coldbelief import DBNSurvival, load
from coldbelief.errors import InputError
from coldbelief.learning import checkpoint
from coldbelief.progress import listening
from coldbelief.survival.cox import Outcomes, ridge_cox
from coldbelief.survival.ranks import Ranks
from coldbelief.tasks.cox_baselines import fit_cox_baselines

CLINICAL = ["age", "stage"]


def follow_up(risk, rng):
    """Exponential times whose hazard is exp(risk), about a third of them censored."""
    times, ends = rng.exponential(np.exp(-risk)), rng.exponential(2, len(risk))
    return np.c_[np.minimum(times, ends), times < ends]


def small(**settings):
    return DBNSurvival((8,), **{"pretrain_updates": 10, "max_epochs": 2, "random_state": 0, **settings})


@pytest.fixture(scope="module")
def cohort():
    """Patients with gaps in every kind of column, their outcomes, and their true risks."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(900, 6)), columns=list("abcdef"))
    stage, age = rng.integers(3, size=900), rng.normal(65, 10, 900)
    risk = 0.8 * X["a"].to_numpy() + 0.6 * (stage - 1) + 0.04 * (age - 65)
    X = np.exp(X).assign(age=age, stage=np.array(["I", "II", "III"], object)[stage], empty=np.nan)
    return X.mask(rng.random(X.shape) < 0.02), follow_up(risk, rng), risk


@pytest.fixture(scope="module")
def model(cohort):
    return small(covariates=CLINICAL).fit(cohort[0][:600], cohort[1][:600])


def test_tied_times_give_what_lifelines_does(rng):
    X = rng.normal(size=(120, 3))
    time, event = follow_up(X[:, 0], rng).T
    outcomes = Outcomes(np.ceil(4 * time), event == 1)
    reference = CoxPHFitter().fit(pd.DataFrame(X).assign(time=outcomes.time, event=event), "time", "event")
    weights = ridge_cox(X, outcomes, 0.0)
    np.testing.assert_allclose(weights, reference.params_, atol=1e-3)
    assert outcomes.loss(X @ weights)[0] == pytest.approx(-reference.log_likelihood_)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.floats(-4, 4)), min_size=1, max_size=12))
def test_the_gradient_is_that_of_the_loss(rows):
    time, event, risk = map(np.array, zip(*rows, strict=True))
    outcomes, tensor = Outcomes(time, event), torch.tensor(risk, requires_grad=True)
    outcomes.differentiable_loss(tensor).backward()
    expected = approx_fprime(risk, lambda risk: outcomes.loss(risk)[0]) / max(event.sum(), 1)
    np.testing.assert_allclose(tensor.grad, expected, atol=1e-5)


def test_ranks_share_ties_and_put_gaps_at_the_median(rng):
    X = rng.poisson(2, (100, 2)).astype(float)
    ranks = Ranks.fit(X)
    np.testing.assert_allclose(ranks(X), ((rankdata(X, axis=0) - 0.5) / 100 - 0.5) * 12**0.5, atol=1e-12)
    np.testing.assert_array_equal(ranks(np.full((1, 2), np.nan)), ranks(np.median(X, axis=0)[None]))


def test_risks_and_curves_are_near_the_truth(model, cohort):
    X, y, risk = (each[600:] for each in cohort)
    assert model.score(X, y) > concordance_index(y[:, 0], -risk, y[:, 1]) - 0.02
    times = np.array([0, 0.2, 0.7, 1.5])
    assert np.abs(model.predict_survival(X, times) - np.exp(-np.outer(np.exp(risk), times))).mean() < 0.05
    assert model.feature_risk(cohort[0][:600]).std() == pytest.approx(1)
    assert (model.predict(cohort[0][:600]) > model.risk_cut_).mean() == 0.5


def test_the_baselines_are_strong_and_hold_only_arrays(model, cohort):
    baselines = fit_cox_baselines(model, cohort[0][:600], cohort[1][:600])
    X, _, risk = (each[600:] for each in cohort)
    ridge = baselines["ridge_cox"].risk(model.regressors(X))
    assert np.corrcoef(ridge, risk)[0, 1] > 0.93
    assert np.abs(baselines["ridge_cox"].survival(ridge, [1])[:, 0] - np.exp(-np.exp(risk))).mean() < 0.06
    encoded = pd.get_dummies(cohort[0][CLINICAL].fillna({"age": 65, "stage": "II"}), drop_first=True, dtype=float)
    table = encoded[:600].assign(time=cohort[1][:600, 0], event=cohort[1][:600, 1])
    plain = CoxPHFitter().fit(table, "time", "event").predict_log_partial_hazard(encoded[600:])
    assert np.corrcoef(baselines["clinical_only"].risk(model.regressors(X)), plain)[0, 1] > 0.99
    assert all(isinstance(field, np.ndarray) for each in baselines.values() for field in astuple(each))


def test_a_patient_gets_one_answer_alone_reloaded_and_with_an_unseen_level(model, cohort, tmp_path):
    X = cohort[0][600:]
    model.save(tmp_path / "model")
    again = load(tmp_path / "model")
    np.testing.assert_allclose(again.predict_survival(X[3:4], [1, 2])[0], model.predict_survival(X, [1, 2])[3])
    np.testing.assert_allclose(again.predict(X.assign(stage="IV")), model.predict(X.assign(stage=None)))
    assert again.feature_names_in_.tolist() == X.columns.tolist()


def test_a_nonlinear_hazard_is_learned_where_ridge_cox_fails(rng):
    X = rng.normal(size=(800, 8))
    y = follow_up(1.5 * X[:, 0] * X[:, 1], rng)
    model = DBNSurvival(max_epochs=10, random_state=0).fit(X[:400], y[:400])
    ridge = fit_cox_baselines(model, X[:400], y[:400])["ridge_cox"].risk(model.regressors(X[400:]))
    assert model.score(X[400:], y[400:]) > concordance_index(y[400:, 0], -ridge, y[400:, 1]) + 0.12


def test_groups_keep_a_repeated_patient_from_passing_for_a_signal(rng):
    X, y = rng.normal(size=(100, 300)).repeat(3, axis=0), follow_up(np.zeros(100), rng).repeat(3, axis=0)
    grouped, fooled = (small().fit(X, y, groups).predict(X).std() for groups in (np.arange(100).repeat(3), None))
    assert grouped < fooled / 2


def test_covariates_alone_find_levels_that_are_in_no_order(rng, tmp_path):
    X = pd.DataFrame({"histology": rng.choice(["adeno", "small cell", "squamous"], 300)})
    y = follow_up(1.2 * (X["histology"] == "small cell").to_numpy(), rng)
    small(covariates=X.columns).fit(X, y).save(tmp_path / "model")
    model = load(tmp_path / "model")
    first, second, third = model.predict(pd.DataFrame({"histology": ["adeno", "small cell", "squamous"]}))
    assert second - (first + third) / 2 == pytest.approx(1.2, abs=0.35)
    assert list(fit_cox_baselines(model, X, y)) == ["clinical_only"]
    assert not model.feature_risk(X).any()


def test_outcomes_come_in_any_plain_form():
    forms = [
        [[5, 1], [9, 0]],
        pd.DataFrame({"os_days": [5, 9], "dead": [True, False]}),
        np.array([(True, 5.0), (False, 9.0)], [("status", bool), ("days", float)]),
    ]
    for outcomes in (Outcomes.of(y, 2) for y in forms):
        assert (outcomes.time.tolist(), outcomes.event.tolist()) == ([5, 9], [True, False])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([5, 9], "two columns"),
        ([[1, 5], [0, 9]], "second holds 5"),
        ([[5, 1], [9, 2]], "second holds 2"),
        ([[1, 1], [0, 1]], "only 0 and 1"),
        ([[np.nan, 1], [9, 1]], "without gaps"),
        ([[-5, 1], [9, 1]], "not negative"),
        ([[5, "dead"], [9, "alive"]], "as numbers"),
        (np.array([(1, 5.0), (0, 9.0)], [("status", int), ("days", float)]), "Boolean"),
        ([[5, 1], [9, 0]], "at least two"),
    ],
)
def test_doubtful_outcomes_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        small().fit(np.eye(2), y)


def test_misplaced_columns_are_named(model, cohort):
    X, y, _ = cohort
    with pytest.raises(InputError, match="'stage' is not numeric"):
        small().fit(X, y)
    with pytest.raises(InputError, match="'sex' must be one column"):
        small(covariates=[*CLINICAL, "sex"]).fit(X, y)
    with pytest.raises(InputError, match="'age' must hold finite numbers, not 'old'"):
        model.predict(X.assign(age="old"))


def test_pipelines_and_grid_search_take_outcomes(cohort):
    X, y, _ = cohort
    search = GridSearchCV(make_pipeline(small()), {"dbnsurvival__covariates": [CLINICAL]}, cv=2, error_score="raise")
    assert search.fit(X[:200], y[:200]).best_score_ > 0.65


def test_an_interrupted_fit_of_twelve_patients_resumes_to_the_same_model(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    X, y, model = cohort[0][:12], cohort[1][:12], small(covariates=CLINICAL, max_epochs=1)

    def stop(task, done, total):
        if (task, done) == ("Fine-tuning", 4):
            raise KeyboardInterrupt

    expected = model.fit(X, y).predict(X)
    with listening(stop), pytest.raises(KeyboardInterrupt):
        model.fit(X, y, checkpoint=tmp_path)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(model.fit(X, y, checkpoint=tmp_path).predict(X), expected)
