"""Studies whose labels are random, in data that offers a way round the split."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import ImageOps

from coldbelief.data.copies import join_rounded_rows, rounded_copies_of, row_fingerprints
from coldbelief.data.generated import draw_tissue

UNTRAINED = ["--sampler", "none", "--layers", 4, "--epochs", 0]


def report_of(folder):
    return " ".join(BeautifulSoup((folder / "report.html").read_text(), "html.parser").get_text(" ").split())


def noise(rng, n_rows, n_columns=6):
    return pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix("f").assign(label=np.arange(n_rows) % 2)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Sixteen pictures, each as it is and mirrored, under a case number that differs on every row."""
    folder, rng, rows = tmp_path_factory.mktemp("copies"), np.random.default_rng(0), []
    for picture in range(16):
        image = draw_tissue(0, 48, 1.0, np.zeros(3), rng)
        for kind, copy in enumerate([image, ImageOps.mirror(image)]):
            copy.save(folder / f"{picture}-{kind}.png")
            rows.append((folder / f"{picture}-{kind}.png", picture % 2, f"C{len(rows)}", picture, kind))
    return pd.DataFrame(rows, columns=["path", "label", "case_id", "picture", "kind"])


def test_copies_under_different_case_numbers_stay_on_one_side(cli, copies, tmp_path):
    copies.to_csv(tmp_path / "t.csv", index=False)
    output = cli("train", tmp_path / "t.csv", "--out", tmp_path / "run", *UNTRAINED)
    assert "32 images have a copy or near-copy in another group" in output
    table = pd.read_csv(tmp_path / "run/predictions.csv")
    assert list(table["group"]) == list(copies["case_id"])
    assert (table.groupby(copies["picture"])["split"].nunique() == 1).all()
    assert (table["split"] == "test").sum() == 8


def test_a_copy_across_the_datas_own_folds_is_seen(cli, copies, tmp_path):
    is_parted = copies["picture"].isin([4, 5])
    is_test = (copies["picture"] < 4) | (is_parted & (copies["kind"] == 1))
    copies.assign(fold=np.where(is_test, 0, 1)).to_csv(tmp_path / "t.csv", index=False)
    cli("train", tmp_path / "t.csv", "--out", tmp_path / "run", "--test-fold", 0, *UNTRAINED)
    sides = pd.read_csv(tmp_path / "run/predictions.csv")["split"]
    assert list(sides == "seen") == list(is_test & is_parted)
    assert list(sides == "test") == list(is_test & ~is_parted)


@pytest.mark.parametrize("form", ["%.3f", "%.2f", "%.3g", "%.5e"])
def test_rounded_rows_are_copies_and_other_rows_are_not(form, rng):
    # Radiomic features differ in scale, and some of them round to nothing.
    rows = rng.lognormal(size=(600, 40)) * 10.0 ** rng.integers(-5, 6, 40)
    rows[rng.random(rows.shape) < 0.02] = np.nan
    rounded = row_fingerprints(np.char.mod(form, rows).astype(float))
    precise = row_fingerprints(rows)
    is_known = np.arange(600) < 400
    np.testing.assert_array_equal(rounded_copies_of(rounded, precise[is_known]), is_known)
    np.testing.assert_array_equal(rounded_copies_of(precise, rounded[is_known]), is_known)
    assert len(set(join_rounded_rows(np.r_[precise, rounded], np.arange(1200)))) == 600


def test_coarse_rows_that_agree_by_chance_are_not_copies(rng):
    rows = row_fingerprints(rng.normal(size=(400, 2)).round(2))
    assert not rounded_copies_of(rows[200:].round(1), rows[:200]).any()


def test_evaluate_knows_a_rounded_table_and_a_tcga_patient(cli, tmp_path, rng):
    table = noise(rng, 60).assign(patient=[f"TCGA-05-A{row:03}" for row in range(60)])
    table.to_csv(tmp_path / "t.csv", index=False)
    cli("train", tmp_path / "t.csv", "--out", tmp_path / "run", *UNTRAINED)
    is_new = pd.read_csv(tmp_path / "run/predictions.csv")["split"] == "test"
    tables = {
        "rounded": table.round(3).assign(patient=[f"p{row}" for row in range(60)]),
        "other-slides": noise(rng, 60).assign(patient=table["patient"].str.lower()),
    }
    for name, again in tables.items():
        again.to_csv(tmp_path / f"{name}.csv", index=False)
        cli("evaluate", tmp_path / "run", tmp_path / f"{name}.csv", "--out", tmp_path / name)
        assert list(pd.read_csv(tmp_path / name / "predictions.csv")["split"]) == list(np.where(is_new, "test", "seen"))


def test_a_report_records_the_command_and_judges_by_balanced_accuracy(cli, tmp_path, rng):
    table = noise(rng, 240).assign(group=np.arange(240) // 2, cohort=np.where(np.arange(240) < 200, "LUAD", "LUSC"))
    table.assign(label=table["group"] % 10 == 0).to_csv(tmp_path / "my table.csv", index=False)
    arguments = ["train", tmp_path / "my table.csv", "--where", "cohort=LUAD", "--out", tmp_path / "run", *UNTRAINED]
    output = cli(*arguments)
    report = report_of(tmp_path / "run")
    assert shlex.join(["coldbelief", *map(str, arguments)]) in report
    assert "Rows selected cohort=LUAD" in report
    assert json.loads((tmp_path / "run/metrics.json").read_text())["where"] == ["cohort=LUAD"]
    assert "Test: balanced accuracy" in output
    assert "Always naming the commonest class would get an accuracy of 8" in report
    assert "By group" in report and "By patient" not in report
    assert " groups: " in output and "patients" not in output
