"""One rule pools tiles into slides, and fields or slides into patients. Only a whole name means "nothing found"."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from slide_files import BENIGN, GLASS, MPP, TILE, TUMOUR, layout, mosaic, tile_of, write_slide

from coldbelief import ConvDBNClassifier, load
from coldbelief.data.slides import Slide
from coldbelief.errors import InputError
from coldbelief.inference.patients import pool_rows
from coldbelief.labels import background_class, positive_class
from coldbelief.learning.pooling import PoolingRule, alarm_levels
from coldbelief.status import NOTHING_TO_READ
from coldbelief.tasks.diagnosis import Diagnosis

CLASSES = np.array(["adenocarcinoma", "benign", "squamous"])
ADENO, CLEAR, SQUAMOUS = np.eye(3) * 0.997 + 0.001
ODD = "Unlike the training data."


def call(probabilities):
    return CLASSES[probabilities.argmax(axis=1)]


def pooled(parts, reasons=None, levels=None, background="benign", areas=None):
    reasons = np.array(reasons or [""] * len(parts), object)
    probabilities, reason = PoolingRule.of(CLASSES, background, levels, call).pool(np.array(parts), reasons, areas)
    return reason or call(probabilities[None])[0]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([CLEAR] * 3 + [ADENO] * 2, "adenocarcinoma"),
        ([CLEAR] * 9 + [SQUAMOUS], "squamous"),
        ([CLEAR] * 36 + [SQUAMOUS] * 6, "squamous"),
        ([CLEAR] * 40 + [SQUAMOUS, ADENO, ADENO], "adenocarcinoma"),
        ([CLEAR] * 9900 + [ADENO] * 100, "adenocarcinoma"),
        ([CLEAR] * 9970 + [ADENO] * 30, "benign"),
    ],
)
def test_a_small_tumour_counts_and_stray_tiles_do_not(parts, expected):
    assert pooled(parts) == expected


def test_doubt_between_two_diseases_does_not_clear_a_patient():
    assert pooled([[0.99, 0.01, 0], [0, 0.01, 0.99], *[CLEAR] * 3], levels=np.full(3, 4.0)) != "benign"


def test_benign_and_normal_together_are_the_background():
    classes = np.array(["benign", "carcinoma", "normal"])
    rule = PoolingRule.of(classes, background_class(classes.tolist()), None, lambda rows: classes[rows.argmax(axis=1)])
    parts = np.eye(3)[[0] * 30 + [2] * 60 + [1] * 5]
    assert [rule.pool(parts[:n], np.full(n, "", object))[0].argmax() for n in (90, 95)] == [2, 1]


def test_without_a_background_a_case_is_its_mean():
    assert pooled([CLEAR] * 97 + [SQUAMOUS] * 3, background=None) == "benign"


def test_validation_data_keeps_a_noisy_model_from_calling_large_benign_slides_cancer(rng):
    def logits(labels):
        return 4.0 * np.eye(3)[labels] + rng.normal(0, 1.5, (len(labels), 3))

    held = np.arange(300) % 3
    levels = alarm_levels(logits(held), held)
    benign = [softmax(logits(np.ones(2000, int)), axis=1) for _ in range(20)]
    assert {pooled(tiles) for tiles in benign} != {"benign"}
    assert {pooled(tiles, levels=levels) for tiles in benign} == {"benign"}
    with_tumour = softmax(logits(np.where(np.arange(2000) < 60, 2, 1)), axis=1)
    assert pooled(with_tumour, levels=levels) == "squamous"


def test_tissue_without_a_diagnosis_never_supports_benign():
    assert pooled([CLEAR] * 100, [ODD] * 5 + [""] * 95) == "benign"
    assert pooled([CLEAR] * 100, [ODD] * 15 + [""] * 85) == ODD
    assert pooled([SQUAMOUS] * 5 + [CLEAR] * 95, [ODD] * 5 + [""] * 95) == ODD
    assert pooled([SQUAMOUS] * 100, [ODD] * 40 + [""] * 60) == "squamous"
    assert pooled([SQUAMOUS] * 100, [ODD] * 60 + [""] * 40) == ODD
    assert pooled([CLEAR] * 10, [ODD] * 3 + [""] * 7, areas=np.r_[[0.1] * 3, [1] * 7]) == "benign"
    assert pooled([ADENO, CLEAR], [NOTHING_TO_READ, ""]) == "benign"


@given(st.integers(1, 400), st.integers(0, 2**32 - 1), st.floats(0, 5))
def test_pooled_probabilities_ignore_order_and_more_tumour_never_clears_a_case(n_parts, seed, level):
    rng = np.random.default_rng(seed)
    parts, reasons = softmax(rng.normal([0, 4, 0], 2, (n_parts, 3)), axis=1), np.full(n_parts, "", object)
    rule = PoolingRule.of(CLASSES, "benign", np.full(3, level), call)
    probabilities, _ = rule.pool(parts, reasons)
    assert probabilities.sum() == pytest.approx(1)
    assert rule.pool(rng.permutation(parts), reasons)[0] == pytest.approx(probabilities)
    parts[rng.integers(n_parts)] = [1 - 1e-9, 1e-12, 1e-9]
    assert rule.clears(probabilities) or not rule.clears(rule.pool(parts, reasons)[0])


@pytest.mark.parametrize(
    ("classes", "background", "positive"),
    [
        (["adenocarcinoma, not otherwise specified", "benign", "squamous"], "benign", None),
        (["non-squamous carcinoma", "squamous carcinoma"], None, "squamous carcinoma"),
        (["low-grade carcinoma", "normal"], "normal", "low-grade carcinoma"),
        (["EGFR negative tumour", "tumour"], None, "tumour"),
        (["lung_aca", "lung_n", "lung_scc"], "lung_n", None),
        (["Cancer", "Non-Tumour"], "Non-Tumour", "Cancer"),
        ([0, 1], 0, 1),
        ([0, 1, 2], None, None),
    ],
)
def test_only_a_whole_name_means_nothing_found(classes, background, positive):
    assert (background_class(classes), positive_class(classes)) == (background, positive)


def test_a_background_can_be_named_or_removed():
    assert background_class(["benign", "stroma", "tumour"], asked="Stroma") == "stroma"
    assert background_class(["benign", "tumour"], "tumour", asked=None) is None
    assert background_class(["benign", "tumour"], positive="benign") == "benign"
    assert positive_class(["carcinoma", "stroma"], background="stroma") == "carcinoma"
    with pytest.raises(InputError, match="--background"):
        background_class(["benign", "tumour"], asked="stroma")


@pytest.fixture(scope="module")
def field_model(tmp_path_factory):
    rng, path = np.random.default_rng(1), tmp_path_factory.mktemp("fields") / "fields.safetensors"
    tiles = [tile_of(kind, rng) for kind in [BENIGN, TUMOUR] * 150]
    model = ConvDBNClassifier((8, 12), sampler="none", max_epochs=5, mpp=MPP, random_state=0)
    model.fit(tiles, ["benign", "tumour, not otherwise specified"] * 150).save(path)
    return path


def test_a_patient_with_two_tumour_fields_of_five_has_a_tumour(cli, field_model, rng, tmp_path):
    for number, kind in enumerate([BENIGN] * 3 + [TUMOUR] * 2):
        Image.fromarray(tile_of(kind, rng)).save(tmp_path / f"{number}.png")
    (tmp_path / "t.csv").write_text("path,patient\n" + "".join(f"{number}.png,A\n" for number in range(5)))
    for options, expected in [([], "tumour, not otherwise specified"), (["--background", "none"], "benign")]:
        cli("predict", field_model, tmp_path / "t.csv", "--out", tmp_path / "out.csv", *options)
        assert pd.read_csv(tmp_path / "out.patients.csv").iloc[0][["status", "prediction"]].tolist() == ["ok", expected]


def test_a_strip_of_tumour_beside_glass_decides_a_slide(field_model, rng, tmp_path):
    pixels = mosaic(np.pad(np.full((6, 6), BENIGN), [(0, 0), (0, 2)], constant_values=-1), rng)
    model = load(field_model)
    assert model.predict([Slide(write_slide(tmp_path / "benign.tif", pixels))]) == ["benign"]
    strip = mosaic(np.full((6, 1), TUMOUR), rng)
    strip[:, : TILE // 4] = GLASS
    pixels[:, -TILE:] = strip
    found = model.examine([Slide(write_slide(tmp_path / "strip.tif", pixels))])
    assert (found.status[0], found.probabilities.argmax()) == ("ok", 1)


def test_one_positive_slide_decides_a_patient_with_many(field_model, rng, tmp_path):
    slides = [Slide(write_slide(tmp_path / f"{n}.tif", mosaic(layout(4 * (n == 0), rng), rng))) for n in range(9)]
    assert load(field_model).predict([slides, slides[1:]]).tolist() == ["tumour, not otherwise specified", "benign"]


def test_a_slide_beside_fields_does_not_pass_the_margin_twice(field_model):
    model = load(field_model)
    table = Diagnosis().blank_table(model).reindex(range(3)).assign(status="ok", reason="")
    table.iloc[:, 2:4] = [[0.05, 0.95], [0.999, 0.001], [0.999, 0.001]]
    rule = replace(model.pooling_rule_, margin=4.0)
    calls = [
        pool_rows(table, [np.arange(3)], model, Diagnosis(), rule, slides)["prediction"][0] for slides in ((), {0})
    ]
    assert calls == ["benign", "tumour, not otherwise specified"]
