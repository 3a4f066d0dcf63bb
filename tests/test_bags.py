import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from coldbelief import DBNClassifier, DBNSurvival, load
from coldbelief.errors import InputError
from coldbelief.learning import checkpoint
from coldbelief.learning.bags import Bags, attend
from coldbelief.progress import listening


def slides(n_bags, seed=0, n_tiles=100, n_tumour=5):
    """Every other bag starts with a few tumour tiles. Each bag's own tint hides them in its mean."""
    rng, labels = np.random.default_rng(seed), np.arange(n_bags) % 2
    tiles = rng.normal(size=(n_bags, n_tiles, 12)) + 0.3 * rng.normal(size=(n_bags, 1, 12))
    tiles[labels == 1, :n_tumour, :6] += 2.5
    return tiles.astype(np.float16), np.array(["benign", "tumour"])[labels]


def small(**settings):
    return DBNClassifier((16,), **{"pretrain_updates": 10, "max_epochs": 15, "random_state": 0, **settings})


@pytest.mark.parametrize("background", ["benign", None])
def test_bag_labels_alone_find_a_small_tumour(background, tmp_path):
    tiles, labels = slides(50)
    small().fit(Bags(tiles), labels, background=background).save(tmp_path / "model")
    model, (tiles, labels) = load(tmp_path / "model"), slides(40, seed=1)
    assert model.score(Bags(tiles), labels) >= 0.9
    evidence = model.tile_evidence(tiles[1])
    assert roc_auc_score(np.arange(100) < 5, evidence[:, 1]) > 0.98
    assert evidence[:, 0].any() == (background is None)
    tiles, labels = slides(10, seed=2, n_tiles=1500, n_tumour=15)
    assert roc_auc_score(labels, model.predict_proba(Bags(tiles))[:, 1]) > 0.9


@given(arrays(float, st.tuples(st.integers(1, 9), st.just(2)), elements=st.floats(-30, 30)))
def test_attention_lies_between_mean_and_maximum_whatever_the_order_or_size(evidence):
    pooled = attend(torch.tensor(evidence)).numpy()
    assert (evidence.mean(axis=0) - 1e-9 <= pooled).all()
    assert (pooled <= evidence.max(axis=0) + 1e-9).all()
    np.testing.assert_allclose(attend(torch.tensor(np.tile(evidence[::-1], (3, 1)))), pooled, atol=1e-9)


def test_bags_on_disk_are_read_only_when_used_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    tiles, labels = slides(12)
    np.save(tmp_path / "tiles.npy", tiles)
    read = []

    class Cache:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            read.append(index)
            return np.load(tmp_path / "tiles.npy", mmap_mode="r")[index]

    bags = Bags(Cache(), pd.DataFrame({"age": range(12)}))
    some = bags[4:][[3, 0]]
    assert (some.table["age"].tolist(), read) == ([7, 4], [])
    np.testing.assert_allclose(some.means(), tiles[[7, 4]].astype(float).mean(axis=1), atol=1e-6)

    def fit(X, **options):
        return small(max_epochs=1).fit(X[:8], labels[:8], X_val=X[8:], y_val=labels[8:], X_unlabelled=X, **options)

    def stop(task, done, total):
        if (task, done) == ("Fine-tuning", 4):
            raise KeyboardInterrupt

    with listening(stop), pytest.raises(KeyboardInterrupt):
        fit(bags, checkpoint=tmp_path / "run")
    resumed = fit(bags, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.predict_proba(bags), fit(Bags(tiles)).predict_proba(bags))
    with pytest.raises(InputError, match="other data"):
        fit(Bags(tiles + 1), checkpoint=tmp_path / "run")


def test_unusable_bags_are_named():
    tiles, labels = slides(8)
    model = small(max_epochs=0).fit(Bags(tiles), labels)
    for bad, message in [
        (tiles[0, :0], "Bag 1 must hold"),
        (tiles[0, :, :3], "Bag 1 has 3"),
        (tiles[0] * np.nan, "Bag 1 contains NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(Bags([tiles[0], bad]))
    with pytest.raises(InputError, match="'normal' is not among"):
        small().fit(Bags(tiles), labels, background="normal")


def test_a_few_tiles_carry_a_bags_risk(rng, tmp_path):
    tiles, labels = slides(150, n_tiles=40, n_tumour=3)
    table = pd.DataFrame({"age": rng.normal(60, 8, 150)})
    risk = 2.5 * (labels == "tumour") + 0.1 * (table["age"] - 60)
    bags, y = Bags(tiles, table), np.c_[rng.exponential(np.exp(-risk)), np.ones(150)]
    model = DBNSurvival((8,), covariates=["age"], pretrain_updates=10, max_epochs=8, random_state=0)
    model.fit(bags[:110], y[:110]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert np.corrcoef(model.predict(bags[110:]), risk[110:])[0, 1] > 0.85
    assert roc_auc_score(np.arange(40) < 3, model.tile_evidence(tiles[111])[:, 0]) > 0.95
    with pytest.raises(InputError, match="trained on bags"):
        model.predict(tiles[0])


def test_scikit_learn_splits_bags():
    tiles, labels = slides(60, n_tiles=20)
    assert cross_val_score(small(max_epochs=5), Bags(tiles), labels, cv=2).mean() > 0.85


def test_a_wide_table_of_few_rows_does_as_well_as_logistic_regression(tmp_path):
    X, y = make_classification(1100, 300, n_informative=20, n_redundant=60, n_clusters_per_class=1, random_state=0)
    plain = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[:100], y[:100])
    small().fit(X[:100], y[:100]).save(tmp_path / "model")
    assert load(tmp_path / "model").score(X[100:], y[100:]) >= plain.score(X[100:], y[100:]) - 0.01
