"""A whole CT scan from its file to its findings: time and peak memory.

    python benchmarks/ct_scan.py RUN [SCAN...]

Without scans, it generates one of 512 x 512 x 400 voxels, with lung in every slice. "predict" is the whole command,
with its start-up and all of its files. The sweep is also set beside the bare network applied patch by patch, in one
orientation and at its best batch size, which is timed on a sample and counted over the points in the lungs.
"""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import command, race, timed

from coldbelief import load
from coldbelief.data.ct import find_scans
from coldbelief.data.ct.lungs import find_lungs
from coldbelief.detection.classifier import PatchClassifier
from coldbelief.detection.sweep import slices_to_sweep, sweep
from coldbelief.imaging.views import centre
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.studies.nodules import find_nodules

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scans import chest, write_volume

SAMPLE = 1024


def generate(path):
    write_volume(path, chest((400, 512, 512), (1.25, 0.7, 0.7)), "RAS")


def patch_by_patch(network, crops, batch_size):
    with reproducible_threads():
        list(parallel_map(torch.no_grad()(network.forward), np.split(crops, len(crops) // batch_size)))


def gain_of_sweeping(model, scan):
    classifier, lungs = PatchClassifier.of(model, str(model.positive_)), find_lungs(scan)
    with reproducible_threads():
        sweeping, _ = timed(sweep, classifier, scan, lungs, 1, 600)
    cut, network = classifier.cut, model.scorer_.network
    voxels = np.random.default_rng(0).choice(np.argwhere(lungs.cells), SAMPLE) * lungs.block
    patches = cut.patches(scan, scan.grid.to_world(voxels))
    crops = np.stack([centre(patch[..., None] / np.float32(255), network.crop) for patch in patches])
    times = race({size: partial(patch_by_patch, network, crops, size) for size in (8, 32, 128)}, rounds=1)
    n_voxels = lungs.cells[np.array(slices_to_sweep(scan, 1)) // lungs.block[0]].sum() * lungs.block[1:].prod()
    n_points = n_voxels / (network.stride**2 * cut.pixel(scan).prod())
    return min(times.values()) * n_points / SAMPLE / sweeping


def main(run, paths):
    with tempfile.TemporaryDirectory() as folder:
        if not paths:
            paths = [Path(folder, "generated.nii")]
            with ProcessPoolExecutor(1) as apart:
                apart.submit(generate, paths[0]).result()
        # The commands come first, since a child's peak memory is never below its parent's.
        commands = [command("predict", run, path, "--out", Path(folder, "found.csv")) for path in paths]
        model = load(run)
        for path, (seconds, peak) in zip(paths, commands, strict=True):
            started = time.process_time()
            reading, scan = timed(find_scans(path)[0].read)
            searching, _ = timed(find_nodules, model, scan, str(model.positive_))
            print(
                f"{path.name}: file to findings {reading + searching:.1f} s ({time.process_time() - started:.1f} s of "
                f"CPU); predict {seconds:.1f} s, {peak:.2f} GB; sweeping is {gain_of_sweeping(model, scan):.0f}x "
                "patch by patch"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(each) for each in sys.argv[2:]])
