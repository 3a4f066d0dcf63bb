"""Timing and data for the benchmarks. OMP_NUM_THREADS sets the threads of coldbelief and of every peer."""

import itertools
import os
import subprocess
import sys
import time

import numpy as np

from coldbelief.data.mnist import read_mnist, reduce_to_6x6


def race(contestants, rounds=5):
    """Each one's best time in seconds. They take turns, after a first call that is not counted."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            times[name].append(timed(run)[0])
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def timed(run, *arguments):
    started = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - started, result


def report(title, seconds):
    ours = seconds.pop("coldbelief")
    fastest = min(seconds, key=seconds.get)
    peers = ", ".join(f"{name} {1e3 * value:.3g} ms" for name, value in seconds.items())
    print(f"{title}: {seconds[fastest] / ours:.1f}x {fastest} (coldbelief {1e3 * ours:.3g} ms, {peers})", flush=True)


def mnist(folder, form):
    """Training and test sets, each ``(X, y)``: "grey", "binarised" once at random, or the paper's "6x6"."""
    rng, sets = np.random.default_rng(0), []
    for images, labels in read_mnist(folder).values():
        X = reduce_to_6x6(images) if form == "6x6" else images.reshape(len(images), -1) / np.float32(255)
        sets.append(((rng.random(X.shape, np.float32) < X).astype(np.float32) if form == "binarised" else X, labels))
    return sets


def bars_and_stripes():
    lines = np.array(list(itertools.product([0, 1], repeat=6)), np.float32)
    return np.unique(np.r_[np.repeat(lines, 6, axis=1), np.tile(lines, 6)], axis=0)


def command(*words):
    """The seconds and the peak gigabytes of a coldbelief command, start-up included."""
    return process(sys.executable, "-m", "coldbelief", *words)


def process(*words):
    started = time.perf_counter()
    running = subprocess.Popen(map(str, words), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(running.pid, 0)
    if status:
        raise RuntimeError(f"{words} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1e6
