"""The search for copies against true groups: python benchmarks/copies.py TABLE, with columns path, group and fold."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import timed
from PIL import Image, ImageOps

from coldbelief.data.copies import find_copies, fingerprint
from coldbelief.data.images import read_image

SIDE, N_SPLITS = 160, 200


def share_without_leak(groups, clusters):
    """Of the test images, those with no true copy outside, when a random quarter of the clusters is the test set."""
    rng, shares = np.random.default_rng(0), []
    for _ in range(N_SPLITS):
        is_test = (rng.permutation(clusters.max() + 1) % 4 == 0)[clusters]
        shares.append(1 - np.isin(groups[is_test], groups[~is_test]).mean())
    return np.mean(shares), np.min(shares)


def measure(name, rows):
    seconds, clusters = timed(find_copies, fingerprints[rows.index])
    groups = pd.factorize(rows["group"])[0]
    clean, worst = share_without_leak(groups, clusters)
    merged = (pd.Series(groups).groupby(clusters).transform("nunique") > 1).mean()
    print(
        f"{name}: {len(rows)} images, {groups.max() + 1} groups, {clusters.max() + 1} clusters "
        f"(largest {np.bincount(clusters).max()}); no leak for {clean:.2%} of test images (worst split {worst:.2%}); "
        f"{merged:.2%} joined to another group; {seconds:.2f} s",
        flush=True,
    )


path = Path(sys.argv[1])
table = pd.read_csv(path)
images = (ImageOps.cover(Image.fromarray(read_image(path.parent / name)), (SIDE, SIDE)) for name in table["path"])
seconds, fingerprints = map(np.array, zip(*(timed(fingerprint, np.atleast_3d(image)) for image in images), strict=True))
print(f"fingerprint: {1e3 * np.median(seconds):.2f} ms, {fingerprints.shape[1]} bytes")

measure("a tenth of the groups", table[pd.factorize(table["group"])[0] % 10 == 0])
measure("all", table)
measure("fold 0", table[table["fold"] == 0])
measure("other folds", table[table["fold"] != 0])
measure("one image a group", table.drop_duplicates("group"))
