import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest, norm
from sklearn import metrics

from coldbelief.labels import positive_class
from coldbelief.learning.calibration import calibrate
from coldbelief.metrics.classification import Scorer


def scores(truth, probabilities, groups=None, positive=None, baseline=None):
    rows = pd.DataFrame({"label": truth.astype(str), "group": np.arange(len(truth)) if groups is None else groups})
    classes = [str(index) for index in range(probabilities.shape[1])]
    return Scorer(rows, classes, positive, 0).compare(probabilities, {} if baseline is None else {"plain": baseline})


@given(seed=st.integers(0, 999), n_classes=st.integers(2, 4))
def test_metrics_are_scikit_learns_with_ties(seed, n_classes):
    rng = np.random.default_rng(seed)
    truth, probabilities = np.arange(30) % n_classes, softmax(rng.integers(3, size=(30, n_classes)), axis=1)
    called, found = (
        probabilities.argmax(axis=1),
        scores(truth, probabilities, positive="1" if n_classes == 2 else None)["test"],
    )
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, called))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, called))
    assert found["auc"] == pytest.approx(
        metrics.roc_auc_score(truth, probabilities if n_classes > 2 else probabilities[:, 1], multi_class="ovr")
    )
    assert found["sensitivity"] == pytest.approx(
        metrics.recall_score(truth, called, average="macro" if n_classes > 2 else "binary")
    )
    assert found["by_class"]["0"]["specificity"] == pytest.approx(metrics.recall_score(truth != 0, called != 0))
    assert found["confusion"] == metrics.confusion_matrix(truth, called).tolist()


def test_copies_within_a_group_do_not_narrow_the_interval(rng):
    truth, probabilities = rng.integers(2, size=200), rng.dirichlet([1, 1], 200)
    copies = np.repeat(np.arange(200), 9)

    def width(*arguments):
        return np.ptp(scores(*arguments)["test"]["intervals"]["accuracy"])

    assert width(truth, probabilities) == pytest.approx(2 * 1.96 * 0.5 / 200**0.5, rel=0.1)
    assert width(truth[copies], probabilities[copies], copies) == pytest.approx(width(truth, probabilities))
    assert width(truth[copies], probabilities[copies]) < width(truth, probabilities) / 2


def test_differences_are_paired_and_absent_classes_have_no_score(rng):
    probabilities = rng.dirichlet([1, 1, 1], 50)
    found = scores(rng.integers(2, size=50), probabilities, baseline=probabilities)
    assert found["differences"]["plain"]["intervals"]["accuracy"] == [0, 0]
    assert found["test"]["by_class"]["2"]["auc"] is None
    assert found["test"]["auc"] is not None


@pytest.mark.parametrize(
    "classes",
    [
        ("cancer", "normal"),
        ("tumour", "Benign"),
        ("1", "0"),
        ("nodule", "non-nodule"),
        ("yes", "no"),
        ("abnormal", "normal"),
        ("Non-small cell", "Normal"),
        ("lung_aca", "lung_n"),
        ("High", "Low"),
    ],
)
def test_the_positive_class_is_the_disease(classes):
    assert positive_class(sorted(classes), None) == classes[0]


def test_calibration_recovers_a_temperature_and_stays_modest_on_few_rows(rng):
    logits = rng.normal(0, 2, (5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert calibrate(3 * logits[:, None], labels, np.ones(1)) == pytest.approx(1 / 3, rel=0.06)
    assert calibrate(logits[:6, None], logits[:6].argmax(axis=1), np.ones(1)) < 2.5


@pytest.mark.parametrize(("n_right", "n"), [(9, 9), (0, 5), (7, 10), (45, 50)])
def test_a_share_of_independent_cases_has_the_interval_of_clopper_and_pearson(n_right, n):
    truth = np.arange(n) % 2
    called = np.where(np.arange(n) < n_right, truth, 1 - truth)
    found = scores(truth, np.eye(2)[called])["test"]["intervals"]["accuracy"]
    assert found == pytest.approx(list(binomtest(n_right, n).proportion_ci()), abs=0.025)


def test_what_rests_on_two_patients_has_no_interval(rng):
    groups = np.arange(200) // 10
    found = scores((groups < 2).astype(int), rng.dirichlet([1, 1], 200), groups, "1")["test"]
    absent = {name for name, ends in found["intervals"].items() if ends is None}
    assert absent == set(found["withheld"]) == {"balanced_accuracy", "sensitivity", "auc"}
    assert "this has 2" in found["withheld"]["auc"]


@pytest.mark.parametrize(("n_positive", "auc"), [(3, 0.5), (10, 0.95)])
def test_intervals_cover_the_truth_with_few_cases(rng, n_positive, auc):
    truth, shift = np.repeat([1, 0], [n_positive, 20]), norm.ppf(auc) / 2**0.5
    expected = dict.fromkeys(["sensitivity", "balanced_accuracy"], norm.cdf(shift)) | {"auc": auc}
    covers = []
    for _ in range(100):
        logits = rng.normal(shift * (2 * truth - 1))
        ends = scores(truth, softmax(np.c_[-logits, logits], axis=1), positive="1")["test"]["intervals"]
        covers.append([ends[name][0] <= value <= ends[name][1] for name, value in expected.items()])
    assert np.mean(covers, axis=0).min() >= 0.92
