import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification

from coldbelief import ConvDBNClassifier, DBNClassifier, load
from coldbelief.imaging.readout import Readout
from coldbelief.learning import checkpoint
from coldbelief.learning.classify import bearable_dropout
from coldbelief.learning.dense import DenseNet
from coldbelief.progress import listening

X, LABELS = make_classification(1500, 200, n_informative=4, n_redundant=0, n_clusters_per_class=1, class_sep=1.5,
                                random_state=0)  # fmt: skip


def fitted(model, n_labels=60, **options):
    return clone(model).fit(X[:n_labels], LABELS[:n_labels], X_unlabelled=X[500:], **options)


def test_pretraining_and_self_training_each_beat_the_labels_alone(tmp_path):
    model = DBNClassifier(max_epochs=20, random_state=0)
    control, pretrained, self_trained = (
        fitted(model.set_params(sampler=sampler, self_training=self_training))
        for sampler, self_training in [("none", False), ("pcd", False), ("none", True)]
    )
    test = X[100:500], LABELS[100:500]
    assert min(pretrained.score(*test), self_trained.score(*test)) > control.score(*test) + 0.04
    self_trained.save(tmp_path / "model")
    again = load(tmp_path / "model")
    assert (again.activation_, again.self_trained_) == ("logistic", True)
    np.testing.assert_array_equal(again.predict_proba(X), self_trained.predict_proba(X))


def test_self_training_that_validation_contradicts_is_dropped(monkeypatch):
    def always_the_first_class(logits):
        return logits.new_tensor([1, 1e-8]).repeat(len(logits), 1)

    monkeypatch.setattr("coldbelief.learning.classify._sharpened", always_the_first_class)
    model = DBNClassifier((16,), sampler="none", max_epochs=5, random_state=0)
    held = {"X_val": X[300:500], "y_val": LABELS[300:500]}
    misled, plain = (fitted(model.set_params(self_training=each), 300, **held) for each in (True, False))
    assert not misled.self_trained_
    np.testing.assert_array_equal(misled.predict_proba(X), plain.predict_proba(X))


def test_dropout_is_strong_only_where_features_are_redundant(rng):
    network, rows = DenseNet([64, 4], "silu"), torch.eye(4).repeat(50, 1)
    network.weights[0].data = torch.eye(4).repeat(1, 16)
    assert bearable_dropout(network, rows.repeat(1, 16), rng) == 0.5
    assert bearable_dropout(network, torch.nn.functional.pad(rows, (0, 60)), rng) < 0.5


def test_plentiful_labels_are_fine_tuned_as_usual():
    model = fitted(DBNClassifier((4,), sampler="none", max_epochs=1), 1200)
    assert (model.activation_, model.self_trained_) == ("silu", False)


def test_interrupted_self_training_resumes_to_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    model = DBNClassifier((8,), pretrain_updates=5, max_epochs=1, random_state=0)

    def stop(task, done, total):
        if (done, total) == (12, 20):
            raise KeyboardInterrupt

    with listening(stop), pytest.raises(KeyboardInterrupt):
        fitted(model, checkpoint=tmp_path)
    np.testing.assert_array_equal(fitted(model, checkpoint=tmp_path).predict_proba(X), fitted(model).predict_proba(X))


def test_a_self_trained_readout_finds_clusters_that_its_few_labels_only_hint_at(rng):
    plain, self_trained = (Readout(1, (4,), 2) for _ in range(2))
    labels = np.arange(1000) % 2
    noise = rng.normal(size=(1000, plain.weights.shape[1]))
    statistics, targets = torch.tensor(noise + 0.6 * labels[:, None]).float(), torch.eye(2)[labels[:6]]
    plain.fit(statistics[:6], targets)
    self_trained.self_train(statistics[:6], targets, statistics[6:600])
    right = [each(statistics[600:]).argmax(1).numpy() == labels[600:] for each in (plain, self_trained)]
    assert right[1].mean() > right[0].mean() + 0.04


@pytest.mark.parametrize(("n_unlabelled", "is_self_trained"), [(0, False), (8, False), (24, True)])
def test_an_image_model_self_trains_only_when_labels_are_scarce(n_unlabelled, is_self_trained, rng):
    images = rng.integers(256, size=(32, 24, 24, 3), dtype=np.uint8)
    model = ConvDBNClassifier((4, 4), sampler="none", max_epochs=1, stain=True, random_state=0)
    data = {"X": images[:8], "y": np.arange(8) % 2, "X_unlabelled": images[8 : 8 + n_unlabelled]}
    with_it, without = (clone(model).set_params(self_training=each).fit(**data) for each in (True, False))
    np.testing.assert_array_equal(with_it.filters_, without.filters_)
    assert np.array_equal(with_it.predict_proba(images), without.predict_proba(images)) != is_self_trained
