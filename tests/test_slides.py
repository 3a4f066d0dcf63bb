import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score
from slide_files import BENIGN, GLASS, MPP, TILE, TUMOUR, layout, mosaic, tile_of, write_slide

from coldbelief import ConvDBNClassifier, DBNClassifier, DBNSurvival, TileDBN, load
from coldbelief.data.pyramids import read_header
from coldbelief.data.slides import Slide
from coldbelief.errors import InputError
from coldbelief.imaging import tile_features
from coldbelief.imaging.formatting import as_floats
from coldbelief.imaging.slide_reading import open_tiles
from coldbelief.imaging.stains import NEUTRAL, Palette, normalise
from coldbelief.workflows.prediction_jobs import output_stems

QUICK = ["--layers", "8,12", "--image-size", TILE, "--pretrain-updates", 10, "--epochs", 12, "--sampler", "cd"]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Of each patient's two slides, one may hold 5% tumour. The last slide is blank. Tumour shortens survival."""
    folder, rng, rows, layouts = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0), [], {}
    for patient in range(28):
        for number in range(2):
            name, label = f"p{patient}-{number}.tif", ["benign", "tumour"][patient % 2]
            layouts[name] = layout(3 * (patient % 2) * (number == 0), rng)
            rows.append((name, label, f"p{patient}", [900, 100][patient % 2] + patient, 1, 60 + patient % 7))
    layouts[name][:] = -1
    for name, kinds in layouts.items():
        write_slide(folder / name, mosaic(kinds, rng))
    pd.DataFrame(rows, columns=["path", "label", "patient", "days", "dead", "age"]).to_csv(
        folder / "t.csv", index=False
    )
    return folder / "t.csv", layouts


@pytest.fixture(scope="module")
def slide_run(cli, cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slide-run")
    assert "1 no_tissue" in cli("train", cohort[0], "--out", folder, *QUICK)
    return folder


@pytest.fixture(scope="module")
def tile_model(tmp_path_factory):
    """Trained on single tiles, whose scale it does not know."""
    rng, path = np.random.default_rng(1), tmp_path_factory.mktemp("tile-model") / "tiles.safetensors"
    tiles = [tile_of(kind, rng) for kind in [BENIGN, TUMOUR] * 150]
    model = ConvDBNClassifier((8, 12), sampler="none", max_epochs=5, random_state=0)
    model.fit(tiles, ["benign", "tumour"] * 150).save(path)
    return path


def read_heat(path):
    features = json.loads(path.read_text())["features"]
    assert all(each["properties"]["objectType"] == "tile" for each in features)
    return {
        tuple(each["geometry"]["coordinates"][0][0]): each["properties"]["measurements"].get("heat", 0)
        for each in features
    }


@pytest.mark.slow
def test_patients_labels_alone_find_a_small_tumour(cli, cohort, slide_run, tmp_path):
    metrics, table = json.loads((slide_run / "metrics.json").read_text()), pd.read_csv(slide_run / "predictions.csv")
    assert metrics["patients"]["test"]["auc"] == 1
    assert metrics["tiles"] == 55 * 64
    assert table.iloc[-1][["status", "split"]].tolist() == ["no_tissue"] * 2
    cli("predict", slide_run, cohort[0], "--out", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps")
    for own, again in [("predictions.csv", "out.csv"), ("patients.csv", "out.patients.csv")]:
        tables = (pd.read_csv(path)["p_tumour"] for path in (slide_run / own, tmp_path / again))
        np.testing.assert_allclose(*tables, rtol=1e-6)
    hits = []
    for name in table["path"][(table["split"] == "test") & (table["label"] == "tumour")][::2]:
        heat = read_heat(tmp_path / "maps" / name.replace(".tif", ".heatmap.geojson"))
        hits += [cohort[1][name][y // TILE, x // TILE] == TUMOUR for x, y in sorted(heat, key=heat.get)[-3:]]
    assert np.mean(hits) > 0.85


@pytest.mark.slow
def test_slides_without_labels_join_pretraining(cli, cohort, tmp_path, monkeypatch):
    opened, counts, fit = set(), [], DBNClassifier.fit
    sampled = "coldbelief.estimators.tiles.sampling.open_tiles"
    monkeypatch.setattr(sampled, lambda slide, form: opened.add(slide.path) or open_tiles(slide, form))

    def counting(self, X, *arguments, **keywords):
        counts.append((len(X), len(keywords["X_unlabelled"])))
        return fit(self, X, *arguments, **keywords)

    monkeypatch.setattr(DBNClassifier, "fit", counting)
    cli("train", cohort[0], "--out", tmp_path, *QUICK, "--labelled-groups", 3, "--epochs", 1)
    split = pd.read_csv(tmp_path / "predictions.csv", index_col="path")["split"]
    assert counts == [(4, (split == "unlabelled").sum())]
    assert set(split[[path.name for path in opened]]) == {"train", "unlabelled"}


def test_features_are_cached_by_content_and_a_damaged_entry_is_made_again(cohort, slide_run, tmp_path, monkeypatch):
    model, original = load(slide_run), cohort[0].with_name("p1-0.tif")
    expected, renamed = model.predict_proba([Slide(original)]), shutil.copy(original, tmp_path / "other.tif")
    with monkeypatch.context() as patch:
        patch.setattr(tile_features, "describe_tiles", None)
        np.testing.assert_array_equal(model.predict_proba([Slide(renamed)]), expected)
    entry = model._extractor.slide_entry(Slide(renamed))
    entry.write_bytes(entry.read_bytes()[:500])
    np.testing.assert_array_equal(model.predict_proba([Slide(renamed)]), expected)
    shutil.copy(cohort[0].with_name("p0-0.tif"), renamed)
    assert model.predict_proba([Slide(renamed)])[0, 1] < expected[0, 1]


@pytest.mark.slow
def test_survival_from_slides_counts_each_patient_once(cli, cohort, tmp_path):
    outcome = ["--time", "days", "--event", "dead"]
    cli("train", cohort[0], "--out", tmp_path / "run", *outcome, "--covariates", "age", *QUICK, "--epochs", 6)
    metrics, patients = (
        json.loads((tmp_path / "run/metrics.json").read_text()),
        pd.read_csv(tmp_path / "run/patients.csv"),
    )
    assert metrics["test"]["n"] == (patients["split"] == "test").sum() == 7
    assert roc_auc_score(np.arange(28) % 2, patients["risk"]) > 0.75
    cli("predict", tmp_path / "run", cohort[0], "--out", tmp_path / "out.csv", "--heatmaps", tmp_path / "maps")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.patients.csv")["risk"], patients["risk"], atol=1e-6)
    assert len(pd.read_csv(tmp_path / "out.curves.csv")) == 28
    cli("evaluate", tmp_path / "run", cohort[0], "--out", tmp_path / "again", *outcome)
    assert json.loads((tmp_path / "again/metrics.json").read_text())["test"] == metrics["test"]
    slide = cohort[0].with_name("p0-0.tif")
    assert "covariates" in cli("predict", tmp_path / "run", slide, "--out", tmp_path / "out.csv", status=2)


@pytest.mark.slow
def test_survival_from_slides_ranks_every_large_tumour_above_the_typical_benign_patient(rng, tmp_path):
    has_tumour = np.arange(28) % 2
    slides = [
        Slide(write_slide(tmp_path / f"{n}.tif", mosaic(layout(12 * k, rng), rng))) for n, k in enumerate(has_tumour)
    ]
    head = DBNSurvival(sampler="cd", pretrain_updates=10, max_epochs=6)
    model = TileDBN(head, n_filters=(8, 12), sampler="cd", pretrain_updates=10, image_size=TILE, random_state=0)
    risk = model.fit(slides[:20], np.c_[900 - 800 * has_tumour + np.arange(28), np.ones(28)][:20]).predict(slides)
    assert risk[1::2].min() > np.median(risk[::2])


def test_every_input_is_counted_and_a_missing_scale_is_asked_for(cli, slide_run, tmp_path, rng):
    fragment = np.full((20, 20), -1)
    fragment[7:11, 7:11] = BENIGN  # half a millimetre
    for name, kinds in {"ample": layout(0, rng), "blank": -np.ones((9, 9)), "fragment": fragment}.items():
        write_slide(tmp_path / f"{name}.tif", mosaic(kinds, rng))
    write_slide(tmp_path / "bare.tif", mosaic(layout(0, rng), rng), mpp=None)
    (tmp_path / "cut.svs").write_bytes((tmp_path / "ample.tif").read_bytes()[:99])
    output = cli("predict", slide_run, tmp_path, "--out", tmp_path / "out.csv", status=1)
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table["status"]) == ["ok", "unreadable", "no_tissue", "unreadable", "ok"]
    assert table[table["status"] != "ok"].iloc[:, 2:-1].isna().all(axis=None)
    assert list(table["reason"].notna()) == list(table["status"] != "ok")
    for phrase in ("bare.tif does not record its scale", "--mpp", "cut.svs is damaged", "2 ok", "1 no_tissue"):
        assert phrase in output
    cli("predict", slide_run, tmp_path, "--out", tmp_path / "given.csv", "--mpp", 2 * MPP, status=1)
    given = pd.read_csv(tmp_path / "given.csv")
    assert given["status"][1] != "unreadable"
    assert given["p_tumour"][0] == table["p_tumour"][0]


@pytest.mark.parametrize(("mpp", "side"), [(0.265, 966), (0.25, 1024)])
def test_tiles_are_sized_in_microns(mpp, side, tmp_path, rng):
    pixels = np.tile(mosaic(np.zeros((3, 3), int), rng), (11, 11, 1))
    tiles = Slide(write_slide(tmp_path / "a.tif", pixels, mpp)).tiles(256, 512)
    assert tiles.side == side
    np.testing.assert_array_equal(tiles[0], pixels[:side, :side])
    assert Slide(tmp_path / "a.tif").tiles(256, 200)[0].shape[0] == round(side / 4)


@given(st.integers(20, 300), st.integers(20, 300), st.integers(24, 90), st.sampled_from([0, 0.25, 0.5]))
def test_tiles_cover_all_of_the_tissue(tmp_path_factory, width, height, side, overlap):
    path = tmp_path_factory.mktemp("cover") / "a.png"
    Image.new("RGB", (width, height), (200, 120, 190)).save(path)
    covered = np.zeros((height, width), bool)
    for x, y in Slide(path, 2.0, overlap=overlap).tiles(2.0 * side, 24).corners:
        covered[y : y + side, x : x + side] = True
    assert covered[: height - side // 20, : width - side // 20].all()


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_the_heat_lies_on_the_marked_tile_at_any_stride(overlap, cli, tile_model, tmp_path, rng):
    pixels = Image.fromarray(mosaic(np.pad([[TUMOUR]], ((4, 1), (6, 1))), rng)).resize((2048, 1536), Image.BICUBIC)
    pixels.crop((0, 0, 2000, 1400)).save(tmp_path / "a.png", compress_level=0)
    options = ["--out", tmp_path / "out.csv", "--mpp", MPP / 8, "--heatmaps", tmp_path, "--overlap", overlap]
    cli("predict", tile_model, tmp_path / "a.png", *options, "--trained-mpp", MPP)
    heat = read_heat(tmp_path / "a.heatmap.geojson")
    assert heat[1536, 1024] > max(value for (x, y), value in heat.items() if x <= 1280 or y <= 768)
    overlay = np.asarray(Image.open(tmp_path / "a.overlay.png"), int)
    yellowness = overlay[:, :, 1] - overlay[:, :, 2]
    y, x = np.nonzero(yellowness > 0.6 * yellowness.max())
    np.testing.assert_allclose(np.median([x, y], axis=1) * 2000 / overlay.shape[1], [1664, 1152], atol=80)
    assert (tmp_path / "a.top1.png").exists()
    assert (tmp_path / "a.heatmap.png").exists()


def test_a_model_without_a_scale_asks_for_it(cli, tile_model, cohort, tmp_path):
    assert "--trained-mpp" in cli("predict", tile_model, cohort[0], "--out", tmp_path / "out.csv", status=2)
    assert not list(tmp_path.iterdir())
    cli("evaluate", tile_model, cohort[0], "--out", tmp_path, "--trained-mpp", MPP)
    assert json.loads((tmp_path / "metrics.json").read_text())["patients"]["test"]["auc"] > 0.95


def test_other_stains_are_recognised_and_other_pictures_are_not(tile_model, rng):
    model, tiles = load(tile_model), np.array([tile_of(kind, rng) for kind in [BENIGN, TUMOUR] * 20])
    shifted = np.uint8(np.clip((tiles - 150.0) * [0.7, 0.9, 1.1] + [175, 130, 125], 0, 255))
    probabilities, status = model.assess(shifted)
    assert (probabilities.argmax(axis=1) == np.arange(40) % 2).mean() >= 0.95
    assert (status == "ok").mean() >= 0.95
    stripes = np.broadcast_to(np.uint8([[0, 200, 0], [250, 0, 0]] * 16), (TILE, TILE, 3))
    odd = [rng.integers(256, size=(TILE, TILE, 3), dtype=np.uint8), stripes, np.full((TILE, TILE, 3), GLASS, np.uint8)]
    assert list(model.assess(odd)[1]) == ["unfamiliar", "unfamiliar", "no_tissue"]


def test_a_tile_without_contrast_is_left_alone_and_gets_no_diagnosis(tile_model):
    white, pink = (np.full((160, 160, 3), colour, np.uint8) for colour in (255, (230, 150, 200)))
    speck = white.copy()
    speck[80, 80] = 0
    for tile in map(as_floats, (white, pink, speck)):
        np.testing.assert_array_equal(normalise(tile), tile)
    assert "ok" not in load(tile_model).assess([white, pink, speck])[1]


@given(st.lists(st.floats(0.6, 1.0), min_size=3, max_size=3), st.floats(0, 0.1))
def test_normalising_undoes_a_change_of_colour(gains, shift):
    tile = as_floats(tile_of(BENIGN, np.random.default_rng(0)))
    changed = normalise(np.float32(tile * gains + shift))
    assert np.abs(changed - normalise(tile)).mean() < 0.015
    np.testing.assert_allclose(Palette.of(changed).mean, NEUTRAL.mean, atol=0.02)


def test_classes_that_differ_only_in_colour_are_still_learned(rng):
    tints = np.array([[1.0, 0.9, 0.85], [0.8, 0.85, 1.0]])[np.arange(120) % 2]
    images = np.uint8([tile_of(BENIGN, rng) * tint for tint in tints])
    model = ConvDBNClassifier((8,), sampler="none", max_epochs=2, validation_fraction=0.3, random_state=0)
    assert model.fit(images[:90], np.arange(90) % 2).score(images[90:], np.arange(30) % 2) == 1


@given(st.lists(st.text(max_size=200).filter(lambda text: "\0" not in text), max_size=6))
def test_output_names_are_distinct_and_stay_in_their_folder(names):
    stems = output_stems([*names, *names])
    assert len({stem.casefold() for stem in stems}) == 2 * len(names)
    assert all(stem[0] != "." and not set(stem) & set("/\\:") and len(stem.encode()) < 200 for stem in stems)


def test_a_missing_extra_is_named(cli, cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    assert '".[slides]"' in cli("train", cohort[0], "--out", tmp_path, "--tile-microns", 99, status=2)


def test_real_slides_are_tiled(shared_data):
    known, unknown = sorted((shared_data / "slides").glob("*.svs"))
    assert read_header(known).is_slide
    tiles = Slide(known).tiles(128, 128)
    assert (tiles.side, 35 < len(tiles) < 75) == (257, True)
    with pytest.raises(InputError, match="--mpp"):
        Slide(unknown).tiles(128, 128)
    assert len(Slide(unknown, 0.5).tiles(128, 128)) > 50


def test_ink_on_a_few_tiles_does_not_move_a_slides_palette(rng):
    tiles = as_floats(np.array([tile_of(BENIGN, rng) for _ in range(30)]))
    inked = tiles.copy()
    inked[:2] = [0.1, 0.1, 0.6]
    np.testing.assert_allclose(Palette.of_tiles(inked), Palette.of_tiles(tiles), atol=0.01)


def test_old_heat_maps_go_and_a_patient_with_an_unread_slide_has_no_result(cli, cohort, slide_run, tmp_path):
    (tmp_path / "t.csv").write_text("path,patient\na.tif,A\ngone.svs,A\n")
    for source, n_maps in [("p1-0.tif", 11), ("p27-1.tif", 0)]:
        shutil.copy(cohort[0].with_name(source), tmp_path / "a.tif")
        cli(
            "predict",
            slide_run,
            tmp_path / "t.csv",
            "--out",
            tmp_path / "o.csv",
            "--heatmaps",
            tmp_path / "m",
            status=1,
        )
        assert len(list((tmp_path / "m").iterdir())) == n_maps
        assert pd.read_csv(tmp_path / "o.patients.csv")["status"].tolist() == ["unreadable"]
