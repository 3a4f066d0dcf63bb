"""What a report for publication holds, and the commands diff and embed."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from slide_files import layout, mosaic, write_slide

from coldbelief import DBNSurvival, load
from coldbelief.data.bags import feature_files, read_layout
from coldbelief.metrics import survival_checks
from coldbelief.metrics.clinical_use import THRESHOLDS, calibration_slope, decision_curve
from coldbelief.studies.importance import correlated_sets
from coldbelief.workflows.spreadsheet import read_csv, write_csv

QUICK = ["--layers", 6, "--sampler", "none", "--epochs", 3]
OUTCOME = ["--time", "days", "--event", "dead"]


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Two rows for each of 120 patients. Only ``size``, and its near twin ``volume``, bear on the outcomes."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("publishing") / "table.csv"
    size = rng.normal(size=120)
    patients = pd.DataFrame(
        {"patient": [f"P{number}" for number in range(120)], "site": rng.choice(list("abcdef"), 120)}
    )
    patients["label"] = np.array(["benign", "adeno", "squamous"])[np.digitize(size, [-0.4, 0.4])]
    patients["coarse"] = np.where(patients["label"] == "benign", "benign", "cancer")
    patients["sex"] = ["", "", "", *rng.choice(["f", "m"], 117)]
    patients = patients.assign(days=rng.exponential(np.exp(-size)), dead=rng.random(120) < 0.7, size=size)
    rows = patients.loc[patients.index.repeat(2)]
    rows = rows.assign(size=rows["size"] + 0.3 * rng.normal(size=240), noise=rng.normal(size=240))
    rows.assign(volume=0.2 * rng.normal(size=240) - rows["size"], other=rng.normal(size=240)).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def study(cli, table):
    def run(name, *options, command="train", features="size:other"):
        if not (folder := table.parent / name).exists():
            cli(command, table, "--out", folder, "--features", features, *QUICK, *options)
        return folder

    return run


def test_a_report_has_the_flow_the_cohort_and_the_columns_that_matter(study):
    run = study("selected", "--where", "site!=a", "--folds", 2, command="crossval")
    metrics, rows = metrics_of(run), pd.read_csv(run / "predictions.csv")
    assert metrics["flow"]["listed"] == 240 and metrics["flow"]["parts"]["test"]["rows"] == len(rows) < 240
    cohort = metrics["cohort"]
    assert cohort["n"]["all"] == cohort["n"]["fold 0"] + cohort["n"]["fold 1"] == len(rows) // 2
    sex = cohort["characteristics"]["sex"]
    assert sex["missing"]["all"] == len({"P0", "P1", "P2"} & set(rows["group"])) > 0
    assert sum(level["all"] for level in sex["levels"].values()) + sex["missing"]["all"] == cohort["n"]["all"]
    first, *others = metrics["importance"]["sets"]
    assert set(first["columns"]) == {"size", "volume"} and all(each["rise"] < first["rise"] / 4 for each in others)
    page = (run / "report.html").read_text()
    assert all(part in page for part in ("Flow of cases", "The cohort", "calibration slope", "Decision curves"))


def test_diff_pairs_the_common_cases(cli, study, tmp_path):
    good, poor = study("good"), study("poor", features="noise,other")
    assert "A minus B" in cli("diff", good, poor, "--out", tmp_path)
    found = metrics_of(tmp_path)
    assert found["test"]["auc"] == pytest.approx(metrics_of(good)["test"]["auc"])
    assert found["baselines"]["b"]["accuracy"] == pytest.approx(metrics_of(poor)["test"]["accuracy"])
    gap, (low, high) = found["differences"]["b"]["auc"], found["differences"]["b"]["intervals"]["auc"]
    assert gap == pytest.approx(found["test"]["auc"] - metrics_of(poor)["test"]["auc"])
    assert low < gap < high and gap > 0.1 and not found["cautions"]
    assert len(pd.read_csv(tmp_path / "cases.csv")) == found["test"]["n"] == 60


def test_diff_merges_classes_and_notes_other_training_cases(cli, study, tmp_path):
    fine, coarse = study("good"), study("coarse", "--label", "coarse", "--folds", 2, command="crossval")
    assert "--merge" in cli("diff", fine, coarse, "--out", tmp_path, status=2)
    assert "learned from different" in cli("diff", fine, coarse, "--out", tmp_path, "--merge", "cancer=adeno,squamous")
    found = metrics_of(tmp_path)
    assert (found["classes"], found["positive"], found["test"]["n"]) == (["benign", "cancer"], "cancer", 60)


def test_diff_refuses_unfair_splits(cli, study, tmp_path):
    good = study("good")
    for other, message in [
        (study("by-row", "--group", "none"), "kept the group"),
        (study("by-site", "--split-by", "site"), "kept the held-out value"),
        (study("survival", *OUTCOME, "--covariates", "sex"), "cannot be compared"),
        (tmp_path, "has no test results"),
    ]:
        assert message in cli("diff", other, good, "--out", tmp_path / "out", status=2)
    swapped = tmp_path / "swapped"
    swapped.mkdir()
    (swapped / "metrics.json").write_text((good / "metrics.json").read_text())
    rows = pd.read_csv(good / "predictions.csv")
    rows.replace({"split": {"test": "train", "train": "test"}}).to_csv(swapped / "predictions.csv", index=False)
    assert "no test case in common" in cli("diff", good, swapped, "--out", tmp_path / "out", status=2)


def test_a_prognosis_has_its_checks_and_is_compared_by_patient(cli, study, tmp_path):
    good, poor = study("survival", *OUTCOME, "--covariates", "sex"), study("chance", *OUTCOME, features="noise")
    metrics = metrics_of(good)
    assert metrics["cox_terms"][0]["ratio"] == pytest.approx(metrics["hazard_ratio"]["ratio"])
    assert any(term["term"].startswith("sex") for term in metrics["cox_terms"]) and metrics["median_follow_up"] > 0
    assert {"forest.svg", "decision_curves.svg", "importance.svg"} <= {path.name for path in good.glob("figures/*")}
    cli("diff", good, poor, "--out", tmp_path)
    gap = metrics["test"]["c_index"] - metrics_of(poor)["test"]["c_index"]
    assert metrics_of(tmp_path)["differences"]["b"]["c_index"] == pytest.approx(gap)


def test_the_calibration_slope_is_a_logistic_regressions_and_its_interval_covers(rng):
    n_covered = 0
    for _ in range(100):
        log_odds = rng.normal(0, 3, 150)
        happened = rng.random(150) < expit(log_odds / 2)
        found = calibration_slope(expit(log_odds).repeat(2), happened.repeat(2), pd.Series(np.arange(300) // 2))
        n_covered += found["interval"][0] < 0.5 < found["interval"][1]
    plain = LogisticRegression(C=1e9, tol=1e-9).fit(log_odds[:, None], happened)
    assert found["slope"] == pytest.approx(plain.coef_.item(), rel=1e-4) and n_covered >= 89
    assert calibration_slope(expit(log_odds), log_odds > 0, pd.Series(range(150))) is None


@given(st.integers(0, 999))
def test_net_benefit_is_true_positives_less_weighted_false_ones(seed):
    predicted, draws = np.random.default_rng(seed).random((2, 30))
    happened, called = draws < predicted, predicted >= THRESHOLDS[:, None]
    curves = decision_curve({"model": predicted}, lambda chosen: happened[chosen].mean())["net_benefit"]
    expected = (called & happened).mean(1) - (called & ~happened).mean(1) * THRESHOLDS / (1 - THRESHOLDS)
    np.testing.assert_allclose(curves["model"], expected, atol=1e-12)


def test_survival_checks_agree_with_lifelines_and_notice_crossing_hazards(rng):
    covariates = pd.DataFrame({"age": rng.normal(60, 10, 400), "arm": rng.choice(["a", "b"], 400, p=[0.6, 0.4])})
    score, censoring = rng.normal(size=400), rng.uniform(0, 4, 400)
    time = rng.exponential(np.exp(-score / 2)) ** np.where(covariates["arm"] == "b", 0.4, 1)
    patients = pd.DataFrame({"time": np.minimum(time, censoring), "event": time < censoring, "fold": 0})
    _, age, arm = survival_checks.cox_terms(patients, score, covariates)
    encoded = patients[["time", "event"]].assign(score=score, age=covariates["age"], arm=covariates["arm"] == "b")
    plain = CoxPHFitter().fit(encoded, "time", "event").hazard_ratios_
    assert arm["term"] == "arm: b against a" and arm["ratio"] == pytest.approx(plain["arm"], rel=1e-3)
    assert arm["proportional_p"] < 0.001 < age["proportional_p"]
    assert survival_checks.median_follow_up(patients) == pytest.approx(2, abs=0.4)
    curves = survival_checks.decision_curve_at(patients, {"model": np.zeros(400)}, 1.0)["net_benefit"]
    risk = 1 - KaplanMeierFitter().fit(patients["time"], patients["event"]).predict(1.0)
    assert curves["all"][0] == pytest.approx(risk - (1 - risk) * 0.02 / 0.98)


def test_the_survival_networks_count_only_where_they_add_to_the_regression(rng):
    X = rng.normal(size=(400, 4))
    for risk, is_used in ((X[:, 0], False), (1.5 * X[:, 0] * X[:, 1], True)):
        y = np.c_[rng.exponential(np.exp(-risk)), np.ones(400)]
        assert DBNSurvival((8,), sampler="none", max_epochs=6, random_state=0).fit(X, y).uses_networks_ == is_used


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_every_column_is_in_one_set_and_twins_share_theirs(n_columns, most, seed):
    features = pd.DataFrame(np.random.default_rng(seed).normal(size=(30, n_columns))).add_prefix("f")
    sets = correlated_sets(features.assign(twin=-np.exp(features["f0"]), constant=1.0), most)
    assert sorted(name for each in sets for name in each) == sorted([*features, "twin", "constant"])
    assert len(sets) <= most and any({"f0", "twin"} <= set(each) for each in sets)


@given(st.text("=+-@;a 1", min_size=1))
def test_a_written_table_reads_back_as_it_was(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, pd.DataFrame({"label": [text], "n": [1]}))
    assert read_csv(path)["label"].tolist() == [text]


def test_embed_gives_a_tables_last_hidden_layer_and_replaces_only_its_own_file(cli, study, table, tmp_path):
    run, out = study("good"), tmp_path / "out.npz"
    for _ in range(2):
        cli("embed", run, table, "--out", out)
    expected = load(run).transform(pd.read_csv(table).loc[:, "size":])
    np.testing.assert_allclose(np.load(out)["features"], expected, atol=1e-5)
    assert expected.shape == (240, 6) and np.load(out)["path"][1] == "table.csv[1]"
    np.savez(out, images=np.zeros(3))
    assert "did not write it" in cli("embed", run, table, "--out", out, status=2)


def test_embed_writes_a_slides_tiles_in_a_form_that_is_read_again(cli, tissue, tmp_path, rng):
    run, slide = tmp_path / "run", write_slide(tmp_path / "a.tif", mosaic(layout(0, rng, 3), rng))
    cli("train", tissue, "--out", run, "--mpp", 4, *QUICK, "--epochs", 1)
    cli("embed", run, slide, tissue, "--out", tmp_path / "out.npz", "--tiles", tmp_path / "tiles")
    features, tiles = np.load(tmp_path / "out.npz")["features"], feature_files([tmp_path / "tiles" / "a.h5"])[0]
    assert len(features) == 97 and np.isfinite(features).all() and len(np.unique(features, axis=0)) == 97
    np.testing.assert_allclose(tiles[:].mean(axis=0), features[0], rtol=1e-4, atol=1e-5)
    assert len(np.unique(read_layout(tmp_path / "tiles" / "a.h5", len(tiles)).corners, axis=0)) == len(tiles) > 1
    assert "trained on images" in cli("predict", run, tmp_path / "tiles", "--out", tmp_path / "out.csv", status=2)
