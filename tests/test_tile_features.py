"""Files of tile features, through every command."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from coldbelief import BagDBN, DBNClassifier, load
from coldbelief.data.bags import feature_files, files, read_layout, summarise
from coldbelief.errors import InputError
from coldbelief.learning.bags import CaseBags
from coldbelief.sequences import Cases

QUICK = ["--layers", 16, "--sampler", "cd", "--pretrain-updates", 5, "--epochs", 8]
WIDTH, N_TILES, N_TUMOUR = 12, 40, 8
MIXING = np.random.default_rng(1).normal(size=(4, WIDTH))


def grid(n_tiles, side):
    return np.c_[np.arange(n_tiles) % 8, np.arange(n_tiles) // 8] * side + 3 * side


def write_trident(path, tiles):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=tiles, chunks=(1, tiles.shape[1]), maxshape=(None, tiles.shape[1]))
        file["coords"] = grid(len(tiles), 384)
        file["coords"].attrs.update(patch_size=256, patch_size_level0=512, overlap=64)


def write_clam(path, tiles, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=tiles, **{"chunks": (min(3, len(tiles)), tiles.shape[1]), **storage})
        file["coords"] = grid(len(tiles), 256).astype(np.int32)


def write_stamp(path, tiles):
    with h5py.File(path, "w") as file:
        file["feats"], file["coords"] = tiles.astype(np.float16), grid(len(tiles), 128.0)
        file.attrs.update(unit="um", tile_size_um=128.0, tile_size_px=224)


WRITERS = {
    "trident.h5": write_trident,
    "clam.h5": write_clam,
    "packed.h5": lambda path, tiles: write_clam(path, tiles, compression="gzip"),
    "stamp.h5": write_stamp,
    "plain.npy": np.save,
    "swapped.npy": lambda path, tiles: np.save(path, np.asfortranarray(tiles, ">f8")),
    "tensor.pt": lambda path, tiles: torch.save(torch.tensor(tiles), path),
    "array.pt": lambda path, tiles: torch.save(tiles, path),
    "named.pt": lambda path, tiles: torch.save({"feats": torch.tensor(tiles).half()}, path),
}


def slide(rng, has_tumour, mixing=MIXING):
    """Tiles near a subspace, as an encoder's are. The first few of a tumour slide differ."""
    causes = rng.normal(size=(N_TILES, 4))
    if has_tumour:
        causes[:N_TUMOUR, 0] = 4 + causes[:N_TUMOUR, 0] / 2
    return (causes @ mixing + 0.2 * rng.normal(size=(N_TILES, WIDTH))).astype(np.float16).astype(np.float32)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The table of 80 slides of 60 patients, in every format."""
    folder, rng, rows = tmp_path_factory.mktemp("bags"), np.random.default_rng(0), []
    months = rng.exponential(np.where(np.arange(60) % 2, 3, 60))
    for number in range(80):
        patient, (ending, write) = number % 60, list(WRITERS.items())[number % len(WRITERS)]
        write(folder / f"{number}-{ending}", slide(rng, patient % 2))
        label = ["benign", "tumour"][patient % 2]
        rows.append([f"{number}-{ending}", f"P{patient}", label, months[patient], 1, 50 + patient if patient else ""])
    table = pd.DataFrame(rows, columns=["path", "patient", "label", "months", "dead", "age"])
    table.to_csv(folder / "slides.csv", index=False)
    return folder / "slides.csv"


@pytest.fixture(scope="module")
def run(cli, cohort):
    cli("train", cohort, "--out", cohort.parent / ".run", *QUICK)
    return cohort.parent / ".run"


@given(st.sampled_from(list(WRITERS)), st.integers(1, 30), st.integers(1, 5), st.integers(0, 99))
def test_every_format_gives_the_same_rows_from_disk(tmp_path_factory, name, n_tiles, width, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("formats") / name
    tiles = rng.normal(size=(n_tiles, width)).astype(np.float16).astype(np.float32)
    WRITERS[name](path, tiles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_SMALL_BYTES", 0)
        bags = CaseBags(Cases(feature_files([path, path])).grouped([2]))
        rows = np.flatnonzero(np.r_[True, rng.random(2 * n_tiles - 1) < 0.5])
        np.testing.assert_array_equal(bags[0][rows], np.r_[tiles, tiles][rows])
        np.testing.assert_array_equal(bags[0][1:], np.r_[tiles, tiles][1:])
        np.testing.assert_allclose(bags.means()[0], tiles.mean(axis=0), atol=1e-6)


def test_each_tools_coordinates_are_understood(tmp_path, rng):
    for name, expected in {"trident.h5": (512, False), "clam.h5": (256, False), "stamp.h5": (128, True)}.items():
        WRITERS[name](tmp_path / name, slide(rng, False))
        assert read_layout(tmp_path / name, N_TILES)[1:] == expected
    with pytest.raises(InputError, match="'coords' needs that many pairs"):
        read_layout(tmp_path / "clam.h5", 3)


def test_a_diagnosis_is_learned_beside_two_baselines_and_is_evaluated_alike(cli, cohort, run, tmp_path):
    metrics = json.loads((run / "metrics.json").read_text())
    assert list(metrics["baselines"]) == ["mean_tile", "attention_pooling"]
    assert min(each["auc"] for each in (metrics["test"], metrics["patients"]["test"])) > 0.95
    assert metrics["baselines"]["attention_pooling"]["auc"] > 0.9 and metrics["declined"]["n"] == 0
    assert metrics["cohort"]["n"]["all"] == 60 and metrics["cohort"]["characteristics"]["age"]["missing"]["all"] == 1
    cli("evaluate", run, cohort, "--out", tmp_path)
    again = json.loads((tmp_path / "metrics.json").read_text())
    assert again["test"]["n"] == metrics["test"]["n"]
    for name, scores in metrics["baselines"].items():
        assert again["baselines"][name]["log_loss"] == pytest.approx(scores["log_loss"], abs=1e-5)


def test_a_patients_slides_are_one_bag(cli, cohort, run, tmp_path):
    cli("predict", run, cohort, "--out", tmp_path / "out.csv")
    table, patients = pd.read_csv(cohort), pd.read_csv(tmp_path / "out.patients.csv", index_col="group")
    slides = feature_files([cohort.parent / path for path in table["path"][table["patient"] == "P1"]])
    together = load(run).predict_proba([np.concatenate([slides[0], slides[1]])])
    assert patients["p_benign"]["P1"] == pytest.approx(together[0, 0], rel=1e-3)


def test_heat_maps_lie_where_the_coordinates_say(cli, run, tmp_path, rng):
    for name in ("trident.h5", "stamp.h5", "plain.npy"):
        WRITERS[name](tmp_path / name, slide(rng, True))
    output = cli("predict", run, tmp_path, "--out", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps", "--mpp", 0.5)
    assert "plain.npy has no 'coords'" in output and (tmp_path / "maps" / "stamp.heatmap.png").exists()
    for name, step, side in (("trident", 384, 512), ("stamp", 256, 256)):
        tiles = json.loads((tmp_path / "maps" / f"{name}.heatmap.geojson").read_text())["features"]
        rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
        assert (rings[:, 0] == grid(N_TILES, step)).all() and (rings[:, 2] - rings[:, 0] == side).all()
        heat = [tile["properties"]["measurements"].get("heat", 1) for tile in tiles]
        assert roc_auc_score(np.arange(N_TILES) < N_TUMOUR, heat) > 0.95


class Marker:
    def __reduce__(self):
        return print, ("a pickle ran",)


def write_link(path, tiles):
    with h5py.File(path, "w") as file:
        file["features"] = h5py.ExternalLink("other.h5", "features")


FAULTS = {
    "narrow.npy": (lambda path, tiles: np.save(path, tiles[:, :5]), "has 5 features a tile"),
    "gap.h5": (lambda path, tiles: write_clam(path, np.r_[tiles, tiles[:1] * np.nan]), "first in tile 40"),
    "empty.pt": (lambda path, tiles: torch.save(torch.zeros(0, WIDTH), path), "empty bag"),
    "flat.npy": (lambda path, tiles: np.save(path, tiles[0]), "shape (tiles, features)"),
    "code.pt": (lambda path, tiles: torch.save(Marker(), path), "never loaded"),
    "objects.npy": (lambda path, tiles: np.save(path, np.array([Marker()])), "cannot be read"),
    "patches.h5": (lambda path, tiles: h5py.File(path, "w").close(), "no 'features' or 'feats'"),
    "link.h5": (write_link, "in the file itself"),
    "text.h5": (lambda path, tiles: path.write_text("features"), "is damaged"),
}


def test_a_bad_file_costs_one_named_row_and_stops_training(cli, cohort, run, tmp_path, rng):
    for name, (write, _) in FAULTS.items():
        write(tmp_path / name, slide(rng, False))
    np.save(tmp_path / "sound.npy", slide(rng, False))
    assert "a pickle ran" not in cli("predict", run, tmp_path, "--out", tmp_path / "out.csv", status=1)
    cli("embed", run, tmp_path, "--out", tmp_path / "out.npz", status=1)
    table, embedded = pd.read_csv(tmp_path / "out.csv"), np.load(tmp_path / "out.npz")
    reasons = dict(zip(table["path"], table["reason"], strict=True))
    for name, (_, cause) in FAULTS.items():
        assert name in reasons[str(tmp_path / name)] and cause in reasons[str(tmp_path / name)]
    assert embedded["status"].tolist() == table["status"].tolist() and embedded["features"].shape == (10, 16)
    assert np.isfinite(embedded["features"]).all(axis=1).tolist() == table["path"].str.contains("sound").tolist()

    slides = pd.read_csv(cohort)
    slides["path"] = [tmp_path / "narrow.npy", *(cohort.parent / path for path in slides["path"][1:])]
    slides.to_csv(tmp_path / "slides.csv", index=False)
    assert "narrow.npy has 5 features" in cli("train", tmp_path / "slides.csv", "--out", tmp_path / "run", status=2)
    assert "not apply to tile features" in cli("train", cohort, "--out", tmp_path / "run", "--stain", status=2)


def test_a_changed_file_is_read_again(tmp_path, rng):
    np.save(tmp_path / "a.npy", np.ones((3, 2)))
    assert summarise(tmp_path / "a.npy").n_tiles == 3
    np.save(tmp_path / "a.npy", np.ones((4, 2)))
    assert summarise(tmp_path / "a.npy").n_tiles == 4


def test_another_encoders_bags_are_declined_until_the_model_is_adapted(cli, run, tmp_path, rng):
    other, labels = np.random.default_rng(2).normal(size=(4, WIDTH)), np.arange(24) % 2
    for number, label in enumerate(labels):
        (folder := tmp_path / "lab" / ["benign", "tumour"][label]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", slide(rng, label, other))
    own, foreign = ([slide(rng, label, mixing) for label in labels] for mixing in (MIXING, other))
    model = load(run)
    assert set(model.assess(own)[1]) == {"ok"} and set(model.assess(foreign)[1]) == {"unfamiliar"}
    cli("adapt", run, tmp_path / "lab", "--out", tmp_path / "adapted")
    adapted = load(tmp_path / "adapted")
    assert set(adapted.assess(foreign)[1]) == {"ok"} and adapted.score(foreign, model.classes_[labels]) > 0.8
    np.testing.assert_allclose(adapted.predict_proba(own), model.predict_proba(own))


def test_a_prognosis_is_learned_and_its_baselines_are_stored(cli, cohort, tmp_path):
    outcome = ["--time", "months", "--event", "dead"]
    cli("train", cohort, "--out", tmp_path / "run", *outcome, "--covariates", "age", *QUICK, "--epochs", 2)
    cli("evaluate", tmp_path / "run", cohort, "--out", tmp_path / "again", *outcome)
    trained, again = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("run", "again"))
    assert trained["test"]["c_index"] > 0.65 and trained["test"]["n"] == trained["split"]["sizes"]["test"]["groups"]
    assert set(trained["baselines"]) == {"ridge_cox", "clinical_only", "attention_pooling"}
    assert again["baselines"]["attention_pooling"]["c_index"] == trained["baselines"]["attention_pooling"]["c_index"]


def test_samplers_are_compared_on_the_tiles(cli, cohort, tmp_path):
    options = ["--layers", 4, "--pretrain-updates", 1, "--epochs", 1, "--seeds", 2, "--samplers", "", "--chip", "dw2x"]
    cli("compare", cohort, "--out", tmp_path, *options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["split"]["row"] == "slide" and metrics["samplers"]["annealer"]["log_likelihood"]["mean"] < 0


def test_learned_attention_finds_the_tiles_that_tell_two_subtypes_apart(rng, tmp_path):
    def cases(n_cases):
        """Only the marked tiles carry the class. The rest have a tint of their own in the same feature."""
        labels, tiles = np.arange(n_cases) % 2, 0.3 * rng.normal(size=(n_cases, 20, 4))
        tiles[:, :4, 0] += 2
        tiles[:, :4, 1] += labels[:, None] - 0.5
        tiles[:, 4:, 1] += rng.normal(size=(n_cases, 1))
        return list(tiles), labels

    head = DBNClassifier((16,), attention="learned", sampler="none", max_epochs=15)
    BagDBN(head, random_state=0).fit(*cases(80)).save(tmp_path / "model")
    model, (tiles, labels) = load(tmp_path / "model"), cases(60)
    assert model.score(tiles, labels) > 0.9
    attention = [model.head_.tile_attention(each) for each in tiles]
    assert np.mean([each.argmax() < 4 for each in attention]) > 0.9


def test_the_real_cohort_is_learned_and_a_shuffled_encoder_is_declined(shared_data):
    folder = shared_data / "tcga-lung-bags"
    table = pd.read_csv(folder / "slides.csv").drop_duplicates("patient").sample(400, random_state=0)
    slides, labels = feature_files([folder / path for path in table["path"]]), table["label"].to_numpy(str)
    head = DBNClassifier((32,), attention="learned", pretrain_updates=10, max_epochs=5)
    model = BagDBN(head, random_state=0).fit(slides.subset(np.arange(200)), labels[:200])
    probabilities, status = model.assess(slides.subset(np.arange(200, 400)))
    assert roc_auc_score(labels[200:], probabilities[:, 1]) > 0.85 and (status == "ok").mean() > 0.98
    assert set(model.assess([slides[row][:, ::-1] for row in range(200, 400)])[1]) == {"unfamiliar"}
