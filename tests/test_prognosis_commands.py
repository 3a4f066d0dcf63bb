import json

import numpy as np
import pandas as pd
import pytest

from coldbelief import load

OUTCOME = ["--time", "os_days", "--event", "dead"]
QUICK = ["--sampler", "cd", "--pretrain-updates", 5, "--epochs", 2, "--layers", 4]


def write_cohort(path, n_patients, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n_patients, 4)), columns=["f1", "f2", "f3", "f4"])
    table["stage"] = rng.choice(["I", "II", "III"], n_patients)
    life = rng.exponential(700 * np.exp(-table["f1"] - 0.7 * table["stage"].str.len() + 1.4))
    follow_up = rng.uniform(200, 2500, n_patients)
    table["os_days"], table["dead"] = np.ceil(np.minimum(life, follow_up)), np.where(life < follow_up, "Dead", "Alive")
    table["patient"], table["site"] = [f"{seed}{n:03}" for n in range(n_patients)], np.arange(n_patients) % 3
    table.loc[::9, ["f2", "stage"]] = np.nan
    table.to_csv(path, index=False)
    return path


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_a_prognosis_is_trained_predicted_and_evaluated(cli, tmp_path):
    data, run = write_cohort(tmp_path / "a.csv", 200), tmp_path / "run"
    assert "--features" in cli("train", data, "--out", run, *OUTCOME, status=2)
    cli("train", data, "--out", run, *OUTCOME, "--features", "f*", "--covariates", "stage", "--horizons", 365, *QUICK)
    metrics, table = metrics_of(run), pd.read_csv(run / "predictions.csv")
    assert metrics["test"]["c_index"] > metrics["baselines"]["clinical_only"]["c_index"] + 0.05
    assert metrics["hazard_ratio"] is not None
    assert "Kaplan" in (run / "report.html").read_text()
    assert list(table)[:6] == ["path", "status", "risk", "feature_risk", "risk_group", "survival_365"]
    assert (table["risk_group"][table["split"] == "train"] == "high").mean() == 0.5

    shouted = pd.read_csv(data).drop(columns=["os_days", "dead"]).iloc[:, ::-1]
    shouted.assign(stage=shouted["stage"].str.lower()).to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    cli("predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv").iloc[:, 1:], table.iloc[:, [*range(1, 6), -1]])
    cli("predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv", "--horizons", "100,900")
    others, model = pd.read_csv(tmp_path / "out.csv").filter(like="survival_"), load(run)
    assert list(others) == ["survival_100", "survival_900"]
    np.testing.assert_allclose(others, model.predict_survival(pd.read_csv(data)[model.feature_names_in_], [100, 900]))
    curves = pd.read_csv(tmp_path / "out.curves.csv").iloc[:, 1:].to_numpy()
    assert curves.shape[0] == 200 and (np.diff(curves) <= 0).all() and (curves[:, 0] == 1).all()

    shouted.assign(stage="Stage 2").to_csv(tmp_path / "new.csv", index=False)
    assert "'stage' holds 'Stage 2'" in cli("predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv")

    other = write_cohort(tmp_path / "b.csv", 150, seed=1)
    assert "--time" in cli("evaluate", run, other, "--out", tmp_path / "other", status=2)
    cli("evaluate", run, other, "--out", tmp_path / "other", *OUTCOME)
    assert metrics_of(tmp_path / "other")["test"]["c_index"] > 0.7
    assert set(metrics_of(tmp_path / "other")["baselines"]) == {"ridge_cox", "clinical_only"}


def test_crossval_holds_out_sites_and_averages_over_folds(cli, tmp_path):
    data = write_cohort(tmp_path / "a.csv", 90)
    cli("crossval", data, "--out", tmp_path, *OUTCOME, "--features", "f1:f4", "--split-by", "site", "--refit", *QUICK)
    metrics, table = metrics_of(tmp_path), pd.read_csv(tmp_path / "predictions.csv")
    assert (table.groupby("block")["fold"].nunique() == 1).all() and table["fold"].nunique() == 3
    assert metrics["test"]["c_index"] == pytest.approx(np.mean([fold["c_index"] for fold in metrics["folds"]]))
    assert list(load(tmp_path).feature_names_in_) == ["f1", "f2", "f3", "f4"]


@pytest.mark.parametrize("features", ["f*", "constant", "none"])
def test_twelve_patients_and_equal_risks_are_reported_and_do_not_crash(features, cli, tmp_path):
    data = write_cohort(tmp_path / "a.csv", 12)
    pd.read_csv(data).assign(constant=1).to_csv(data, index=False)
    clinical = ["--covariates", "stage"] if features == "none" else []
    cli("crossval", data, "--out", tmp_path, *OUTCOME, "--features", features, "--folds", 3, *clinical, *QUICK)
    assert metrics_of(tmp_path)["test"]["n"] == 12
    if features == "constant":
        assert metrics_of(tmp_path)["test"]["c_index"] == 0.5
        assert {"log_rank", "hazard_ratio"} <= set(metrics_of(tmp_path)["undefined"])
    if features == "none":
        cli("train", data, "--out", tmp_path / "run", *OUTCOME, "--features", "none", *clinical)
        cli("predict", tmp_path / "run", data, "--out", tmp_path / "out.csv")
        assert pd.read_csv(tmp_path / "out.csv")["risk"].notna().all()


def test_tuning_a_prognosis_finds_the_rate_at_which_the_network_learns(cli, tmp_path, rng):
    # Only the network can learn this hazard, so the C-index depends on the settings that are searched.
    table = pd.DataFrame(rng.normal(size=(300, 2)), columns=["f1", "f2"])
    table = table.assign(os_days=rng.exponential(np.exp(-2 * table["f1"] * table["f2"])), dead=1)
    table.to_csv(tmp_path / "a.csv", index=False)
    options = ["--features", "f*", "--sampler", "none", "--layers", 6, "--epochs", 2]
    cli("tune", tmp_path / "a.csv", "--out", tmp_path, *OUTCOME, *options)
    found = metrics_of(tmp_path)
    assert "accuracy" not in found and "Validation C-index" in (tmp_path / "report.html").read_text()
    assert found["c_index"] > 0.7
    assert found["c_index"] > min(np.mean(point["c_indices"]) for point in found["points"]) + 0.1
