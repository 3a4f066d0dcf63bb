import gzip
import hashlib
import json
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from reference import agrees, exact_moments, flat, random_model
from scipy.special import expit
from sklearn.datasets import load_digits, load_iris

from coldbelief import load
from coldbelief.data import fetch
from coldbelief.data.generated import write_tissue
from coldbelief.data.mnist import reduce_to_6x6
from coldbelief.learning.batches import stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import HeavyBall, Schedule, finetune
from coldbelief.samplers import CD, Annealer, Estimate, Sampler
from coldbelief.studies.paper import experiments, protocol
from coldbelief.studies.paper.protocol import Protocol, Rates, Reading, Trial
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.search import Axis, search
from coldbelief.studies.trials import TrialRunner
from coldbelief.workflows import searching


@pytest.fixture
def mnist(tmp_path):
    """scikit-learn's small digits, enlarged and stored as MNIST is."""
    digits, folder = load_digits(), tmp_path / "mnist"
    images = np.pad(np.uint8(digits.images * 15).repeat(3, axis=1).repeat(3, axis=2), ((0, 0), (2, 2), (2, 2)))
    folder.mkdir()
    for prefix, rows in (("train", slice(600)), ("t10k", slice(600, 700))):
        for name, array in (("images-idx3", images[rows]), ("labels-idx1", np.uint8(digits.target[rows]))):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return folder


def test_the_reduction_drops_the_border_and_averages():
    image = np.full((1, 28, 28), 255, np.uint8)
    image[0, 2:26, 2:26] = 0
    image[0, 2:4, 6:10] = 255
    assert reduce_to_6x6(image).tolist() == [[0, 0.5] + [0] * 34]


def test_fetch_checks_reuses_and_mends_its_files(mnist, cli, monkeypatch, tmp_path):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    sums = {path.name: hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest() for path in mnist.iterdir()}
    monkeypatch.setenv("COLDBELIEF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=mnist)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url, folder = f"http://127.0.0.1:{server.server_port}", tmp_path / "cache" / "mnist"
        assert "wrong checksum" in cli("fetch", "mnist", "--url", url, status=2)
        assert "could not be downloaded" in cli("fetch", "mnist", "--url", f"{url}/nowhere", status=2)
        assert not list(folder.iterdir())
        monkeypatch.setattr(fetch, "MNIST_MD5", sums)
        assert cli("fetch", "mnist", "--url", url).splitlines()[-1] == str(folder)
        (damaged := next(folder.iterdir())).write_bytes(b"cut short")
        requests.clear()
        cli("fetch", "mnist", "--url", url)
        server.shutdown()
    assert requests == [f"/{damaged.name}"]


def test_the_checksums_are_mnists(shared_data):
    for name, checksum in fetch.MNIST_MD5.items():
        assert hashlib.md5(gzip.decompress((shared_data / "mnist" / name).read_bytes())).hexdigest() == checksum


@pytest.mark.parametrize("momentum_on", ["step", "weight"])
def test_pretraining_follows_the_toolboxs_update_or_the_papers_equation(momentum_on, rng, monkeypatch):
    class Nothing(Sampler):
        def estimate(self, model, batch, state, rng):
            return Estimate(tuple(map(torch.zeros_like, model.parameters)), {}, {})

    monkeypatch.setattr(Protocol, "sampler", lambda self, name: Nothing())
    X = rng.random((9, 4), np.float32)
    trial = Trial("", Rates(0.8, 0.1, 0, 0), Reading(momentum_on, "neither", "random"), 3, (), 0)
    (found,) = Protocol({"train": (X, None)}, 9, 9).stack(trial, (2,))
    weights, bias, step, bias_step = stream(0, "layer 1").normal(0, 0.1, (2, 4)), np.zeros(2), 0, 0
    kept, carried = (1 - 0.0002, 0.8) if momentum_on == "step" else (0.8, 0)
    for _ in range(3):
        hidden = expit(X @ weights.T + bias)
        step, bias_step = carried * step + 0.1 * hidden.T @ X / 9, carried * bias_step + 0.1 * hidden.mean(axis=0)
        weights, bias = kept * weights + step, bias + bias_step
    np.testing.assert_allclose(found.weights, weights, atol=1e-6)


def test_heavy_ball_is_plain_momentum():
    class Slope:
        n_rows = 1

        def loss(self, network, shard):
            return network.weights[0].sum() + network.biases[0].sum()

        def validation_loss(self, network):
            return None

    network = DenseNet([1, 1], "logistic")
    finetune(network, Slope(), Schedule(3, 1, 0.1, 0, heavy_ball=HeavyBall(0.5, 0)), 0, Checkpoint())
    assert network.weights[0].item() == pytest.approx(-0.1 * (1 + 1.5 + 1.75))


def test_unsampled_visibles_never_reach_the_model(rng):
    model, batch = random_model("binary", 1.5), torch.zeros(2048, 5, dtype=torch.float64)
    runs = [flat(CD(60, sample_visible=False).estimate(model, batch, {}, rng).moments) for _ in range(8)]
    assert not agrees(runs, exact_moments(model))


def test_the_search_walks_past_its_sweep_and_repeats_no_trial(tmp_path):
    calls = []

    def score(trial):
        calls.append(trial)
        return {"accuracy": -abs(np.log10(trial[0]["rate"] / 50)) - abs(trial[0]["momentum"] - 0.9)}

    axes = [Axis("rate", 1.0), Axis("momentum", 0.9, is_momentum=True)]
    for _ in range(2):
        found = search(axes, lambda *trial: trial, TrialRunner(score, "", tmp_path))
        assert found.settings == {"rate": 56.2, "momentum": 0.9}
    assert len(calls) == len({repr(trial) for trial in calls})


def test_train_takes_what_tune_found_on_the_same_split_only(cli, tmp_path):
    load_iris(as_frame=True).frame.rename(columns={"target": "label"}).to_csv(table := tmp_path / "iris.csv")
    options = "--sampler", "none", "--layers", 6, "--epochs", 1
    cli("tune", table, "--out", tmp_path / "tuned", *options)
    cli("train", table, "--out", tmp_path / "run", "--tuned", tmp_path / "tuned", *options)
    found = json.loads((tmp_path / "tuned" / "metrics.json").read_text())
    assert found["settings"].items() <= load(tmp_path / "run").get_params().items()
    assert found["accuracy"] > min(np.mean(point["accuracies"]) for point in found["points"]) + 0.1
    assert "mathdefault" not in (tmp_path / "tuned" / "figures" / "search.svg").read_text()
    assert "another split" in cli(
        "train", table, "--out", tmp_path / "b", "--tuned", tmp_path / "tuned", "--seed", 1, status=2
    )


def test_reproduce_judges_every_claim_and_says_what_it_reduced(mnist, cli, monkeypatch, tmp_path):
    monkeypatch.setitem(experiments.SCALES, "quick", experiments.Scale(60, 16, (0, 20, 50), 20, 4, 1, tunes=False))
    monkeypatch.setattr(experiments, "SEEDS", (0, 1))
    monkeypatch.setattr(protocol, "Annealer", partial(Annealer, n_steps=1, chip_options={"num_sweeps": 5}))
    monkeypatch.setattr(searching, "Recipe", partial(Recipe, "cd", layers=(4,), epochs=1, pretrain_updates=1))
    table = write_tissue(tmp_path / "tissue", n_patients=72, per_patient=1, size=12, seed=0)
    output = cli("reproduce", mnist, "--out", tmp_path / "out", "--quick", "--jobs", 1, "--lung", table)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    verdicts = {row["claim"].split(":")[0]: row["verdict"] for row in metrics["claims"]}
    assert (len(verdicts), len(metrics["readings"])) == (12, 12)
    assert verdicts["CD-1's test accuracy after 10,000 post-training iterations"] == "cannot tell"
    assert verdicts["CD-1000 is nearly exact"] == "holds"
    assert "60 training rows" in output
    assert metrics["lung"]["sizes"] == {"train": 72, "validation": 36, "test": 36}
    assert "about breast tissue" in (tmp_path / "out" / "report.html").read_text()
