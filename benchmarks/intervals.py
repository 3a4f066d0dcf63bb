"""How often the 95% intervals cover the truth, on simulated scores whose true metrics are known.

python benchmarks/intervals.py [diagnosis|prognosis] [TRIALS]
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

from coldbelief.metrics.classification import Scorer
from coldbelief.metrics.survival_summary import score_survival

# The share of a score's variance that the rows of a group have in common.
CORRELATION = 0.7
# Log hazard ratios of a standard normal risk that give about these C-indices.
SLOPES = {0.5: 0.0, 0.95: 11.0}
HORIZON = 1.0


def diagnosis_trial(rng, n_positive, auc, unequal):
    """Yield each interval with its truth. The baseline has the same true scores, and noise of its own."""
    labels = np.repeat([1, 0], [n_positive, max(n_positive, 20)])
    sizes = np.ceil(rng.lognormal(0, 1.5, len(labels))).clip(max=60) if unequal else np.ones(len(labels))
    groups = np.repeat(np.arange(len(labels)), sizes.astype(int))
    shift = norm.ppf(auc) / np.sqrt(2)
    shared = shift * (2 * labels - 1) + np.sqrt(CORRELATION) * rng.normal(size=len(labels))
    scores = shared[groups] + np.sqrt(1 - CORRELATION) * rng.normal(size=(2, len(groups)))
    model, baseline = expit(np.stack([-scores, scores], axis=2))
    rows = pd.DataFrame({"label": labels[groups].astype(str), "group": groups})
    found = Scorer(rows, ["0", "1"], "1", int(rng.integers(2**31))).compare(model, {"other": baseline})
    for name, ends in found["test"]["intervals"].items():
        yield name, ends, auc if name == "auc" else norm.cdf(shift)
        yield f"difference in {name}", found["differences"]["other"]["intervals"][name], 0


def patients_of(rng, n, slope):
    risk = rng.normal(size=n)
    death = rng.exponential(np.exp(-slope * risk))
    return risk, death, np.exp(-HORIZON * np.exp(slope * risk))


def survival_truths(slope):
    """Censoring is at fixed quantiles of the time, so that Harrell's C has one true value at every size."""
    rng = np.random.default_rng(1)
    risk, death, survival = patients_of(rng, 2_000_000, slope)
    ends = np.quantile(death, [0.35, 0.8])
    time, event = follow(rng, death, ends)
    other = rng.permutation(len(risk))
    is_higher = risk > risk[other]
    truths = {
        "c_index": is_higher[event & (time < time[other])].mean(),
        "auc_1": is_higher[(death <= HORIZON) & (death[other] > HORIZON)].mean(),
        "brier_1": np.mean((survival - (death > HORIZON)) ** 2),
    }
    return truths, ends, event.mean()


def follow(rng, death, ends):
    loss = rng.choice(ends, len(death), p=[0.3, 0.7])
    return np.minimum(death, loss), death <= loss


def prognosis_trial(rng, n_events, slope, n_folds, truths, ends, event_rate):
    n = round(n_events / event_rate)
    risk, death, survival = patients_of(rng, n, slope)
    time, event = follow(rng, death, ends)
    patients = pd.DataFrame({"time": time, "event": event, "group": range(n), "fold": np.arange(n) % n_folds})
    model = pd.DataFrame({"risk": risk, "feature_risk": risk, "risk_group": "low", "survival_1": survival})
    found = score_survival(patients.assign(repeat=0), model, {}, None, [HORIZON], int(rng.integers(2**31)))
    for name, interval in found["test"]["intervals"].items():
        yield name, interval, truths[name]
    yield "hazard ratio", found["hazard_ratio"] and found["hazard_ratio"]["interval"], np.exp(slope)
    for point in (found["test"]["calibration"]["1"] or [])[:1]:
        yield "Kaplan-Meier", point["interval"], point["predicted"]


def tally(title, trials):
    """Print the share of given intervals that cover, and in brackets how many were given."""
    covers = defaultdict(list)
    for trial in trials:
        for name, ends, truth in trial:
            covers[name] += [ends[0] <= truth <= ends[1]] if ends else []
    cells = (f"{name} {np.mean(hits):.1%} ({len(hits)})" for name, hits in covers.items() if hits)
    print(f"{title}: {', '.join(cells) or 'all withheld'}", flush=True)


def main(task="diagnosis", n_trials=500):
    rng, trials = np.random.default_rng(0), range(int(n_trials))
    if task == "diagnosis":
        for case in product([2, 3, 5, 10, 50], [0.5, 0.95], [False, True]):
            tally("{} positive, AUC {}, unequal {}".format(*case), (diagnosis_trial(rng, *case) for _ in trials))
        return
    for c_index, slope in SLOPES.items():
        known = survival_truths(slope)
        for n_events, n_folds in [(3, 1), (10, 1), (10, 5), (30, 5), (100, 1)]:
            runs = (prognosis_trial(rng, n_events, slope, n_folds, *known) for _ in trials)
            tally(f"{n_events} events, {n_folds} folds, C {c_index}", runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
