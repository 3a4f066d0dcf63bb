"""Model files from every format version still open and give the answers that they gave. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from coldbelief import load

FILES = sorted(Path(__file__).with_name("stored").glob("*/*.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_gives_its_answers(path):
    with np.load(path.with_suffix(".npz")) as case:
        answers = getattr(load(path), str(case["method"]))(case["X"])
        np.testing.assert_allclose(answers, case["expected"], rtol=1e-3, atol=1e-4)


RUNS = Path(__file__).with_name("stored") / "format1-runs"
SURVIVAL = ["--time", "days", "--event", "dead"]


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("stained", "images.npz", []),
        ("colours", "tints.npz", []),
        ("patches", "images.npz", []),
        ("tile-survival", "images.npz", SURVIVAL),
        ("table", "table.csv", []),
        ("table-survival", "table.csv", SURVIVAL),
    ],
)
def test_a_stored_run_folder_predicts_and_evaluates(name, data, options, cli, tmp_path):
    run, stored = RUNS / name, pd.read_csv(RUNS / name / "predictions.csv")
    results = stored.filter(regex="^(p_|risk$|survival_)")
    cli("evaluate", run, RUNS / data, "--out", tmp_path, *options)
    evaluated = pd.read_csv(tmp_path / "predictions.csv")
    np.testing.assert_allclose(evaluated[list(results)], results, atol=1e-3)
    assert list(evaluated["split"] == "test") == list(stored["split"] == "test")
    before, after = (json.loads((folder / "metrics.json").read_text()) for folder in (run, tmp_path))
    for baseline, scores in before["baselines"].items():
        key = after["measure"]["key"]
        assert after["baselines"][baseline][key] == pytest.approx(scores[key])

    cli("predict", run, RUNS / data, "--out", tmp_path / "out.csv")
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert list(predicted["status"]) == list(stored["status"])
    known = predicted["status"] == "ok"
    np.testing.assert_allclose(predicted[list(results)][known], results[known], atol=1e-3)


def test_a_stored_run_folder_of_format_2_predicts_and_evaluates(cli, tmp_path):
    run = RUNS.with_name("format2-runs") / "stained"
    cli("evaluate", run, RUNS / "images.npz", "--out", tmp_path)
    stored, evaluated = (pd.read_csv(folder / "predictions.csv") for folder in (run, tmp_path))
    np.testing.assert_allclose(evaluated.filter(like="p_"), stored.filter(like="p_"), atol=1e-3)
    assert list(evaluated["status"]) == list(stored["status"])
    assert list(evaluated["split"] == "test") == list(stored["split"] == "test")
