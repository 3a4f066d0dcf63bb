import gzip
import hashlib
import json
import struct
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import agrees, all_states, exact_moments, flat, random_model
from scipy.special import expit, softmax
from sklearn.datasets import load_digits, load_iris

from coldbelief import load
from coldbelief.data import fetch
from coldbelief.data.generated import write_tissue
from coldbelief.data.mnist import reduce_to_6x6
from coldbelief.inference.trials import TrialRunner
from coldbelief.learning.batches import stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import HeavyBall, Schedule, finetune
from coldbelief.models import BinaryRBM
from coldbelief.samplers import CD, Annealer, Estimate, Sampler
from coldbelief.studies.paper import claims, experiments, protocol, scales
from coldbelief.studies.paper.exactness import pair_moments_within
from coldbelief.studies.paper.experiments import ASSUMED, POST, Measured
from coldbelief.studies.paper.protocol import CHIPS, EQUATION_1, TABLE_1, UNSAMPLED, Protocol, Rates, Reading, Trial
from coldbelief.studies.search import Axis, search
from coldbelief.tasks.recipe import Recipe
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
    trial = Trial("", Rates(0.8, 0.1, 0, 0), Reading(momentum_on, "neither", "random"), 3, (), width=2)
    found = Protocol({"train": (X, None)}, 9, 9).first_layer(trial)
    weights, bias, step, bias_step = stream(0, "layer 1").normal(0, 0.1, (2, 4)), np.zeros(2), 0, 0
    kept, carried = (1 - 0.0002, 0.8) if momentum_on == "step" else (0.8, 0)
    for _ in range(3):
        hidden = expit(X @ weights.T + bias)
        step, bias_step = carried * step + 0.1 * hidden.T @ X / 9, carried * bias_step + 0.1 * hidden.mean(axis=0)
        weights, bias = kept * weights + step, bias + bias_step
    np.testing.assert_allclose(found.weights, weights, atol=1e-6)


def test_equation_1_takes_the_models_own_expectation(rng):
    X, visible, hidden = rng.random((9, 4), np.float32), all_states(4), all_states(3)
    trial = Trial(EQUATION_1, Rates(0.8, 2.0, 0, 0), Reading("weight", "neither", "random"), 1, (), width=3)
    weights = stream(0, "layer 1").normal(0, 0.1, (3, 4))
    joint = np.exp(hidden @ weights @ visible.T)
    gradient = expit(X @ weights.T).T @ X / 9 - hidden.T @ joint @ visible / joint.sum()
    found = Protocol({"train": (X, None)}, 9, 9).first_layer(trial)
    np.testing.assert_allclose(found.weights, 0.8 * weights + 2.0 * gradient, atol=1e-6)


@given(seed=st.integers(0, 999), spread=st.sampled_from([0.1, 1, 4]), omitted=st.sampled_from([0.1, 1e-3]))
def test_omitted_states_move_no_moment_beyond_the_bound(seed, spread, omitted):
    class SmallTiles(BinaryRBM):
        tile_bits = 2

    rng, visible = np.random.default_rng(seed), all_states(7)
    weights, visible_bias, hidden_bias = rng.normal(0, spread, (8, 7)), rng.normal(-2, 1, 7), rng.normal(0, 1, 8)
    fields = visible @ weights.T + hidden_bias
    probabilities = softmax(visible @ visible_bias + np.logaddexp(0, fields).sum(axis=1))
    model = SmallTiles(*map(torch.tensor, (weights, visible_bias, hidden_bias)))
    found = pair_moments_within(omitted, model, torch.tensor(rng.random(7)))
    np.testing.assert_allclose(found, expit(fields).T * probabilities @ visible, rtol=0, atol=omitted)


def test_shared_layers_change_no_outcome(rng, tmp_path):
    sets = dict.fromkeys(["train", "test"], (rng.random((30, 5), np.float32), np.arange(30) % 10))
    first = Trial("CD-1", TABLE_1["CD-1"], ASSUMED, 3, (10,))
    changes = {"seed": 1}, {"pre": 2}, {"width": 4}, {"sampler": "CD-2"}, {"rates": TABLE_1["CD-1000"]}
    trials = [first, *(first._replace(**change) for change in changes)]
    trials += [trial._replace(rates=trial.rates._replace(post_rate=0.01)) for trial in trials]
    assert list(map(Protocol(sets, 9, 9, Checkpoint(tmp_path)), trials)) == list(map(Protocol(sets, 9, 9), trials))
    assert len(list(tmp_path.iterdir())) == len(trials)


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


def test_the_search_leaves_a_plateau_that_takes_two_changes_and_ends_at_a_peak():
    def score(trial):
        one, other = np.log10(list(trial[0].values()))
        return {"accuracy": max(0.1, 1 - (one - other) ** 2 - (one + other - 4) ** 2 / 10)}

    found = search([Axis("one", 1.0), Axis("other", 1.0)], lambda *trial: trial, TrialRunner(score, ""))
    assert found.score > 0.7
    for name, value in found.settings.items():
        for factor in (10**-0.25, 10**0.25):
            assert score(({**found.settings, name: value * factor},))["accuracy"] < found.score
        peak = max((point for point in found.points if point["setting"] == name), key=lambda point: point["accuracies"])
        assert peak["value"] == value


def test_verdicts_follow_the_intervals_and_chance_proves_nothing():
    def measured(level, raw):
        even = np.full((4, 3, len(POST)), level)
        curves = dict.fromkeys([*TABLE_1, *UNSAMPLED, CHIPS[1], EQUATION_1], even) | {
            CHIPS[0]: even + np.reshape(raw, (3, 1))
        }
        checks = "long", "long, train", "CD-2000", "low momentum", "high momentum", "CD-1, 50 and 800"
        checks = dict.fromkeys([*checks, "CD-1 unsampled, at CD-1000's rates"], even[0, :, 0])
        return Measured(dict.fromkeys(["figure6", "equation1", "unsampled"], curves), checks)

    def verdicts(claim, raw):
        exactness = [{"errors": {"CD-1000": {"error": error, "noise": 1}}} for error in (3, 3.1, 3.2)]
        rows = claims.judge(scales.SCALES["default"], exactness, measured(0.1, [0, 0, 0]), measured(0.81, raw))
        (row,) = (row for row in rows if row["claim"].startswith(claim))
        return row["verdict"], row["tuned"] and row["tuned"]["verdict"]

    follows = "The raw simulated chip follows"
    assert verdicts(follows, [0, 0.001, 0.002]) == ("cannot tell", "holds")
    assert verdicts(follows, [-0.1, 0, 0.1]) == ("cannot tell", "cannot tell")
    assert verdicts(follows, [-0.1, -0.11, -0.12]) == ("cannot tell", "does not hold")
    assert verdicts("CD-1's test accuracy", [0, 0, 0]) == ("does not hold", "holds")
    assert verdicts("Table 1 has the best rates for CD-1:", [0, 0, 0]) == ("does not hold", None)
    assert verdicts("CD-1000 is nearly exact", [0, 0, 0]) == ("does not hold", None)


def test_only_a_gpu_widens_equation_1_and_the_full_scale_reduces_nothing(monkeypatch):
    assert scales.scale_named("full").reductions() == []
    for device, is_reduced in (("cpu", True), ("cuda", False)):
        monkeypatch.setattr(scales, "kernel_device", lambda work, device=device: torch.device(device))
        assert ("equation 1" in "".join(scales.scale_named("default").reductions())) == is_reduced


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


def one_update_a_check(network, task, schedule, *arguments):
    return finetune(network, task, replace(schedule, n_updates=schedule.n_checks), *arguments)


def only_starts(axes):
    return [axis._replace(decades=(0,)) for axis in axes]


@pytest.mark.slow
def test_reproduce_judges_every_claim_and_says_what_it_reduced(mnist, cli, monkeypatch, tmp_path):
    monkeypatch.setitem(scales.SCALES, "quick", scales.Scale(60, 16, (0, 20, 50), 20, 4, 0, 3, 1, 2, True, False))
    monkeypatch.setattr(experiments, "search", lambda axes, trial, runner: search(only_starts(axes), trial, runner, ()))
    monkeypatch.setattr(protocol, "CD", lambda k, **options: CD(min(k, 20), **options))
    monkeypatch.setattr(protocol, "finetune", one_update_a_check)
    monkeypatch.setattr(claims, "TUNED_AT", (50, 200))
    monkeypatch.setattr(experiments, "SEEDS", (0, 1))
    monkeypatch.setattr(protocol, "Annealer", partial(Annealer, n_steps=1, chip_options={"num_sweeps": 5}))
    monkeypatch.setattr(searching, "Recipe", partial(Recipe, "cd", layers=(4,), epochs=1, pretrain_updates=1))
    table = write_tissue(tmp_path / "tissue", n_patients=72, per_patient=1, size=12, seed=0)
    output = cli("reproduce", mnist, "--out", tmp_path / "out", "--quick", "--jobs", 1, "--lung", table)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    verdicts = {row["claim"].split(":")[0]: row["verdict"] for row in metrics["claims"]}
    assert (len(verdicts), len(metrics["readings"])) == (17, 12)
    assert verdicts["CD-1's test accuracy after 10,000 post-training iterations"] == "cannot tell"
    assert verdicts["CD-1000 is nearly exact"] == "holds"
    assert "60 training rows" in output
    assert np.shape(metrics["curves"]["tuned"]["equation1"]["equation 1"]) == (3, 2, len(POST))
    assert metrics["own_table"]["no pre-training"]["settings"].keys() == {"post_momentum", "post_rate"}
    assert metrics["lung"]["sizes"] == {"train": 72, "validation": 36, "test": 36}
    assert "about breast tissue" in (tmp_path / "out" / "report.html").read_text()
