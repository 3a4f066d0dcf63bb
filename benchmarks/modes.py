"""The default RBM on generated data with separated modes. Usage: modes.py ferromagnet|clusters|ais|digits"""

import sys

import numpy as np
from scipy.ndimage import convolve
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import minmax_scale

from coldbelief import RBM


def ferromagnet_states(rng, side=8, temperature=1.8, n_rows=3000):
    """Draw states of a periodic Ising ferromagnet by checkerboard sweeps, and negate half of them."""
    spins, colours = np.ones((n_rows, side, side)), np.indices((side, side)).sum(0) % 2
    for half_sweep in range(120):
        fields = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (1, 2))
        drawn = np.where(rng.logistic(size=spins.shape) < 2 * fields / temperature, 1, -1)
        spins = np.where(colours == half_sweep % 2, drawn, spins)
    spins[n_rows // 2 :] *= -1
    return spins.reshape(n_rows, -1) > 0


def noisy_prototypes(rng, shares, n_bits, flips, n_rows=2000):
    prototypes = rng.random((len(shares), n_bits)) < 0.5
    return prototypes[rng.choice(len(shares), n_rows, p=shares)] ^ (rng.random((n_rows, n_bits)) < flips), prototypes


def ferromagnet():
    X = ferromagnet_states(np.random.default_rng(0))
    for seed in range(5):
        rbm = RBM(16, random_state=seed).fit(X)
        print(f"{rbm.score(X):.2f} nats, {np.mean(rbm.sample(4000).mean(1) > 0.5):.1%} up", flush=True)


def clusters():
    for seed in range(5):
        X, prototypes = noisy_prototypes(np.random.default_rng(seed), [0.6, 0.25, 0.1, 0.05], 100, 0.05)
        rbm = RBM(16, random_state=seed).fit(X)
        tables = X, rbm.sample(10_000), rbm.set_params(sampler="exact").sample(40_000)
        nearest = [(rows[:, None] != prototypes).sum(2).argmin(1) for rows in tables]
        data, sampled, model = (np.bincount(each, minlength=4) / len(each) for each in nearest)
        print(f"largest error: model {abs(model - data).max():.3f}, sample {abs(sampled - data).max():.3f}", flush=True)


def ais():
    misses = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shares = rng.dirichlet(np.full(rng.integers(2, 13), 2.0))
        X, _ = noisy_prototypes(rng, shares, rng.choice([50, 100, 200]), rng.uniform(0.02, 0.1))
        X = X if seed % 5 else ferromagnet_states(rng, rng.integers(6, 11), rng.uniform(1.6, 2.2), 2000)
        rbm = RBM(int(rng.integers(12, 21)), n_iter=int(rng.integers(10, 40)), random_state=seed).fit(X)
        estimate = rbm.log_partition("ais")
        misses.append((abs(estimate - rbm.log_partition("exact")), estimate.error))
    miss, error = np.transpose(misses)
    print(
        f"{np.sum(miss < 3 * error)} of 40 within three errors; largest miss {miss.max():.2f}, error {error.max():.2f}"
    )


def digits():
    """Run scikit-learn's example of RBM features for digits."""
    X, y = load_digits(return_X_y=True)
    shifts = [np.eye(9)[place].reshape(1, 3, 3) for place in (4, 1, 3, 5, 7)]
    X = np.concatenate([convolve(X.reshape(-1, 8, 8), shift, mode="constant").reshape(-1, 64) for shift in shifts])
    train, test, labels, truth = train_test_split(minmax_scale(X), np.tile(y, 5), test_size=0.2, random_state=0)
    for kind in (RBM, BernoulliRBM):
        rbm = kind(n_components=100, learning_rate=0.06, n_iter=10, random_state=0)
        model = make_pipeline(rbm, LogisticRegression(solver="newton-cg", C=6000)).fit(train, labels)
        print(f"{kind.__name__}: {model.score(test, truth):.3f}", flush=True)


if __name__ == "__main__":
    {"ferromagnet": ferromagnet, "clusters": clusters, "ais": ais, "digits": digits}[sys.argv[1]]()
