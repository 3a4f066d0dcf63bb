import json

import numpy as np
import pandas as pd
import pytest
from scans import DATE, FREE, ON_WALL, PATIENT_ID, PATIENT_NAME, UID, chest, write_series, write_volume

from coldbelief import ConvDBNClassifier, load
from coldbelief.imaging.convnet import TextureNet
from coldbelief.imaging.crop_task import CropTask, Viewer
from coldbelief.learning.thresholds import choose_threshold
from coldbelief.needs import ImageFormat
from coldbelief.sequences import Images

QUICK = ["--layers", "6,8,8", "--sampler", "cd", "--pretrain-updates", 5, "--epochs", 10]
COORDINATES = ["coordX", "coordY", "coordZ"]


@pytest.fixture(scope="module")
def ct_run(cli, tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("ct"), np.random.default_rng(0), []
    for number in range(12):
        spots = [
            (side * rng.uniform(55, 80), back + rng.uniform(-8, 8), 0) for side in (-1, 1) for back in (-35, 15, 62)
        ]
        scan = chest((3, 180, 240), nodules=[(spot, rng.uniform(4, 12)) for spot in spots])
        write_volume(folder / "scans" / f"s{number}.mha", scan)
        others = np.c_[rng.uniform(-125, 125, 50), rng.uniform(-85, 85, 50), np.zeros(50)]
        others = others[np.linalg.norm(others[:, None] - spots, axis=2).min(axis=1) > 14]
        rows += [(f"s{number}", *point, int(n < 6)) for n, point in enumerate([*spots, *others])]
    pd.DataFrame(rows, columns=["seriesuid", *COORDINATES, "class"]).to_csv(folder / "candidates.csv", index=False)
    cli("train", folder / "candidates.csv", "--scans", folder / "scans", "--out", folder / "run", *QUICK)
    return folder / "run"


def test_candidates_train_a_model_that_records_its_cut_and_threshold(ct_run, cli, tmp_path):
    model, metrics = load(ct_run), json.loads((ct_run / "metrics.json").read_text())
    table = pd.read_csv(ct_run / "predictions.csv")
    assert (model.window, model.spacing, metrics["thresholds"]) == ((-1000, 400), 0.7, [model.threshold_])
    assert metrics["test"]["auc"] > 0.97
    assert (table.replace("seen", "test").groupby("group")["split"].nunique() == 1).all()
    assert table["group"].nunique() == 12
    assert ((table["p_1"] >= model.threshold_) == table["prediction"]).all()
    cli("evaluate", ct_run, ct_run.with_name("candidates.csv"), "--scans", ct_run.with_name("scans"), "--out", tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["test"] == metrics["test"]


def test_scans_give_ranked_nodules_and_no_identifying_tag(ct_run, few_seeds, cli, tmp_path):
    scan = chest()
    write_series(tmp_path / "dicom", scan)
    volume = write_volume(tmp_path / "a.nii.gz", scan, "RAI")
    write_series(tmp_path / "gap", scan)[5].unlink()
    sources = tmp_path / "dicom", volume, tmp_path / "gap"
    output = cli("predict", ct_run, *sources, "--out", tmp_path / "out" / "found.csv", status=1)
    assert list(pd.read_csv(tmp_path / "out/found.csv")["status"]) == ["ok", "ok", "unreadable"]
    first, second = (hits for _, hits in pd.read_csv(tmp_path / "out/found.nodules.csv").groupby("path"))
    np.testing.assert_allclose(first[[*COORDINATES, "p_1"]], second[[*COORDINATES, "p_1"]], atol=0.02)
    for nodule in (FREE, ON_WALL):
        assert np.linalg.norm(first[COORDINATES].to_numpy()[:3] - nodule, axis=1).min() < 10
    assert (tmp_path / "out/found.nodules/a.hit01.png").exists()
    written = output.encode() + b"".join(
        path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file()
    )
    assert not any(tag.encode() in written for tag in (PATIENT_NAME, PATIENT_ID, DATE, UID))

    points = pd.DataFrame([("a", -70, 40, 0), ("a", *FREE)], columns=["seriesuid", *COORDINATES])
    points.to_csv(tmp_path / "points.csv", index=False)
    cli("predict", ct_run, volume, "--candidates", tmp_path / "points.csv", "--out", tmp_path / "out/found.csv")
    assert pd.read_csv(tmp_path / "out/found.nodules.csv")[["row", "prediction"]].values.tolist() == [[1, 1], [0, 0]]


def test_ready_cut_patches_are_scored_by_nodule_and_need_their_cut_for_scans(cli, tmp_path, rng):
    label, patches = np.arange(80) // 2 % 2, rng.integers(90, size=(80, 12, 12), dtype=np.uint8)
    patches[label == 1, 4:8, 4:8] += 150
    np.savez(tmp_path / "a.npz", images=patches, label=label, nodule=np.arange(80) // 2, group=np.arange(80) // 4)
    cli("train", tmp_path / "a.npz", "--out", tmp_path / "run", "--sensitivity", 0.9, *QUICK)
    nodules, rows = (pd.read_csv(tmp_path / "run" / name) for name in ("nodules.csv", "predictions.csv"))
    np.testing.assert_allclose(nodules["p_1"], rows.groupby("nodule")["p_1"].mean())
    assert json.loads((tmp_path / "run/metrics.json").read_text())["nodules"]["test"]["n"] == 10
    volume = write_volume(tmp_path / "a.mha", chest((2, 40, 40)))
    assert "--window" in cli("predict", tmp_path / "run", volume, "--out", tmp_path / "out.csv", status=2)


def test_a_sweep_equals_the_network_patch_by_patch(rng):
    patches, image = (
        rng.integers(256, size=(8, 50, 50), dtype=np.uint8),
        rng.integers(256, size=(70, 62), dtype=np.uint8),
    )
    model = ConvDBNClassifier((4, 4, 4, 4), sampler="none", max_epochs=1, augment=False).fit(patches, np.arange(8) % 2)
    logits, first, stride = model.sweep(image)
    assert (logits.shape, first, stride) == ((8, 6, 2), 20.5, 4)
    expected = np.diff(np.log(model.predict_proba([image[12:62, 4:54]])))[0]
    np.testing.assert_allclose(np.diff(logits[4, 2]), expected, atol=1e-4)


def test_a_common_class_is_thinned_but_every_image_can_be_drawn():
    labels = np.r_[np.zeros(3000, int), np.ones(100, int)]
    held = Images.of(np.arange(900, dtype=np.float32).reshape(-1, 1, 1, 1))
    task = CropTask(
        None,
        labels,
        held,
        np.arange(900) % 3,
        Viewer(TextureNet(ImageFormat(1, 1), [1], 3), turns=False, restains=False),
    )
    assert np.bincount(task.held_labels).tolist() == [128] * 3
    assert [image.item() % 3 for image in task.held] == task.held_labels.tolist()
    assert task.n_rows == 400 and (np.diff(task._bounds) > 0).all() and task._bounds[[0, -1]].tolist() == [0, 3100]
    assert np.diff(task.log_priors) == pytest.approx(np.log(0.1))


def test_thresholds_balance_the_classes_or_reach_a_sensitivity(rng):
    is_positive = np.arange(40_000) % 10 == 0
    log_odds = rng.normal(np.where(is_positive, 1.0, -3.0))
    assert choose_threshold(log_odds, is_positive, None) == pytest.approx(1 / (1 + np.e), abs=0.03)
    found = 1 / (1 + np.exp(-log_odds[is_positive])) >= choose_threshold(log_odds, is_positive, 0.89)
    assert 0.89 <= found.mean() < 0.891


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """Six small scans, of which the last has no nodule, and their annotations."""
    folder, rng, rows = tmp_path_factory.mktemp("annotated"), np.random.default_rng(0), []
    for number in range(6):
        spots = [(side * rng.uniform(55, 75), back, 0) for side in (-1, 1) for back in (-30, 25)] * (number < 5)
        nodules = [(spot, rng.uniform(4, 7)) for spot in spots]
        write_volume(folder / f"s{number}.mha", chest((7, 110, 140), (3, 2.3, 2.3), nodules))
        rows += [(f"s{number}", *spot, 2 * radius) for spot, radius in nodules]
    pd.DataFrame(rows, columns=["seriesuid", *COORDINATES, "diameter_mm"]).to_csv(folder / "nodules.csv", index=False)
    return folder / "nodules.csv"


@pytest.fixture
def brief(few_seeds, monkeypatch):
    """Learn from few patches, and learn what is familiar from few views of them."""
    monkeypatch.setattr("coldbelief.detection.examples._N_OTHERS", 45)
    monkeypatch.setattr("coldbelief.imaging.familiarity._MOST_VIEWS", 400)


@pytest.mark.slow
def test_annotated_scans_train_a_detector_that_is_scored_on_new_scans(annotated, brief, cli, tmp_path):
    run = tmp_path / "run"
    assert "false hits a scan" in cli("train", annotated, "--out", run, "--spacing", 1.2, *QUICK)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["thresholds"] == [load(run).hit_threshold_] and metrics["thresholds_from"] == ["validation scans"]
    assert metrics["test"]["n_found"] == metrics["test"]["n_nodules"] > 0 == metrics["test"]["false_hits_a_scan"]
    assert "FROC" in (run / "figures/froc.svg").read_text()

    cli("evaluate", run, annotated, "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again/metrics.json").read_text())["test"] == metrics["test"]
    scans = pd.read_csv(tmp_path / "again/predictions.csv")
    assert list(scans["findings"]) == [4] * 5 + [0] and sum(scans["split"] == "test") == metrics["test"]["n_scans"]

    found = tmp_path / "found.csv"
    cli("predict", run, *(annotated.with_name(f"s{n}.mha") for n in (0, 5)), "--malignancy", run, "--out", found)
    assert list(pd.read_csv(found)["prediction"]) == [1, 0]
    listed = pd.read_csv(tmp_path / "found.nodules.csv")
    assert list(listed)[-4:] == ["seriesuid", "diameter_mm", "volume_mm3", "malignancy_score"]
    assert {"s0.html", "s0.label.nrrd", "s0.mrk.json"} < {path.name for path in tmp_path.glob("found.nodules/*")}
    arguments = "--candidates", tmp_path / "found.nodules.csv", "--out", tmp_path / "rescored.csv"
    cli("predict", run, annotated.with_name("s0.mha"), *arguments)
    rescored = pd.read_csv(tmp_path / "rescored.nodules.csv").drop(columns="row")
    pd.testing.assert_frame_equal(rescored, listed[listed["seriesuid"] == "s0"][list(rescored)])
    cli("predict", run, annotated.with_name("s5.mha"), "--out", found)


@pytest.mark.slow
def test_crossval_scores_every_annotated_scan_once(annotated, brief, cli, tmp_path):
    cli("crossval", annotated, "--folds", 2, "--out", tmp_path, "--spacing", 1.2, *QUICK[:-1], 4)
    scores, scans = (
        json.loads((tmp_path / "metrics.json").read_text())["test"],
        pd.read_csv(tmp_path / "predictions.csv"),
    )
    assert list(scans["seriesuid"]) == [f"s{number}" for number in range(6)] and set(scans["fold"]) == {0, 1}
    low, high = scores["intervals"]["mean_sensitivity"]
    assert scores["n_nodules"] == 20 and low < scores["mean_sensitivity"] <= high and scores["mean_sensitivity"] > 0.8
    assert pd.read_csv(tmp_path / "froc.csv")["sensitivity"].is_monotonic_increasing


def test_an_unfamiliar_scan_is_never_negative(ct_run, few_seeds, cli, tmp_path):
    scan = chest((3, 180, 240), nodules=())
    scan.hu[:, ::2] += 300
    cli("predict", ct_run, write_volume(tmp_path / "a.mha", scan), "--out", tmp_path / "found.csv")
    row = pd.read_csv(tmp_path / "found.csv").iloc[0]
    assert row["status"] == "unfamiliar" and np.isnan(row["prediction"]) and "Unlike" in row["reason"]
    assert pd.read_csv(tmp_path / "found.nodules.csv")[["prediction", "p_1"]].isna().all(axis=None)
    assert [path.name for path in tmp_path.glob("found.nodules/*")] == ["a.html"]
