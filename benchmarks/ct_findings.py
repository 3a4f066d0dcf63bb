"""What a model finds in real scans: as they are, in slabs without a finding, and with generated nodules set in.

    python benchmarks/ct_findings.py RUN FOLDER/annotations.csv [scans] [slabs] [generated] [changed]

A slab is 40 mm of a scan, clear of every annotated nodule by 10 mm. Generated nodules count as found by LUNA16's
rule, and their diameters are those of the hits on them. "changed" imitates thicker slices and other kernels.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from generated_nodules import PLACES, Sites, set_nodule
from scipy import ndimage

from coldbelief import load
from coldbelief.data.ct import Scan
from coldbelief.data.ct.annotations import read_annotations
from coldbelief.data.ct.candidates import COORDINATES
from coldbelief.data.dataset import Columns
from coldbelief.metrics.froc import within
from coldbelief.studies.nodules import find_nodules

SLAB_MM, CLEARANCE_MM = 40, 10
DIAMETERS = (5, 6, 8, 11, 15, 22, 30)
ROUNDS = 2


def search(model, scan):
    return find_nodules(model, scan, str(model.positive_))


def describe(found, nodules):
    """Give the status, the false hits, and the probability and diameter of the best hit on each nodule."""
    on_nodule = within(found.table[COORDINATES].to_numpy(), nodules)
    bests = [found.table[column].head(1).filter(regex="^(p_1|diameter_mm)").round(3) for column in on_nodule.T]
    n_false = np.sum(~on_nodule[: found.n_found].any(axis=1))
    hits = [best.to_dict("records") for best in bests]
    return f"{found.status}, {found.n_found} findings from {found.threshold:.3f}, {n_false} false, {hits}"


def scans(model, cases):
    for name, scan, nodules in cases:
        print(name, describe(search(model, scan), nodules))


def slabs(model, cases):
    results = []
    for _, scan, nodules in cases:
        depth = round(SLAB_MM / scan.grid.spacing[0])
        for first in range(0, len(scan.hu) - depth + 1, depth):
            middle = scan.grid.to_world([first + (depth - 1) / 2, 0, 0])[2]
            if (abs(nodules[:, 2] - middle) > (SLAB_MM + nodules[:, 3]) / 2 + CLEARANCE_MM).all():
                found = search(model, moved(scan, scan.hu[first : first + depth], first, 1))
                results.append(found.status if found.reason else "positive" if found.n_found else "negative")
    print("slabs:", pd.Series(results).value_counts().to_dict())


def generated(model, cases):
    rng, rows = np.random.default_rng(0), []
    for name, scan, nodules in cases * ROUNDS:
        sites, changed, placed, places = Sites(scan), Scan(scan.hu.copy(), scan.affine), nodules, []
        for diameter in DIAMETERS[::-1]:
            for place in PLACES:
                centre = sites.draw(place, diameter / 2, rng)
                while within(centre[None], placed, diameter / 2 + CLEARANCE_MM).any():
                    centre = sites.draw(place, diameter / 2, rng)
                set_nodule(changed, centre, diameter, rng)
                placed = np.r_[placed, [[*centre, diameter]]]
                places.append(place)
        found, own = search(model, changed), placed[len(nodules) :]
        on_nodule = within(found.table[COORDINATES].to_numpy(), own)
        for place, diameter, hits in zip(places, own[:, 3], on_nodule.T, strict=True):
            error = abs(found.table["diameter_mm"][hits.argmax()] - diameter) if hits.any() else np.nan
            rows.append((name, place, diameter, hits.any(), hits[: found.n_found].any(), error))
    table = pd.DataFrame(rows, columns=["scan", "place", "diameter", "listed", "found", "error"]).assign(all="all")
    for key in ("all", "scan", "place", "diameter"):
        print(table.groupby(key).agg({"listed": "mean", "found": "mean", "error": "median"}).round(2))


def changed(model, cases):
    rng = np.random.default_rng(0)
    for name, scan, nodules in cases:
        step = round(5 / scan.grid.spacing[0])
        thick = scan.hu[: len(scan.hu) // step * step].reshape(-1, step, *scan.hu.shape[1:]).mean(axis=1)
        smooth = ndimage.gaussian_filter(scan.hu, (0, 1, 1))
        sharp = 2 * scan.hu - smooth + 40 * rng.standard_normal(scan.hu.shape, np.float32)
        for change, hu, every in (("5 mm", thick, step), ("smooth", smooth, 1), ("sharp and noisy", sharp, 1)):
            print(name, change, describe(search(model, moved(scan, hu, (every - 1) / 2, every)), nodules))


def moved(scan, hu, first, step):
    """Make a scan of other slices, which begin at slice ``first`` and lie ``step`` slices apart."""
    affine = scan.affine * [step, 1, 1, 1]
    affine[:3, 3] = scan.grid.to_world([first, 0, 0])
    return Scan(hu.astype(np.int16), affine)


if __name__ == "__main__":
    annotated = read_annotations(Path(sys.argv[2]), Columns()).scans
    all_cases = [(each.file.short_name, each.file.read(), each.nodules) for each in annotated]
    for check in (scans, slabs, generated, changed):
        if check.__name__ in sys.argv[3:] or not sys.argv[3:]:
            check(load(sys.argv[1]), all_cases)
