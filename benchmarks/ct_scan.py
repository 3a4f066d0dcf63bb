"""Scanning a generated 512 x 512 x 400 CT: peak memory, and time beside the same network applied patch by patch.

    python benchmarks/ct_scan.py run/model.safetensors

The patch side is the bare network, in one orientation and at its best batch size, timed on a sample. It is counted
over the sweep's grid (the box around each slice's lungs), and over only those of its points that lie in the mask.
The scanning side includes masking, resampling, rescoring and merging.
"""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import race, timed

from coldbelief import load
from coldbelief.data.ct import find_scans
from coldbelief.data.ct.lungs import find_lungs
from coldbelief.imaging.views import centre
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.studies.nodules import find_nodules, patch_cut

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scans import chest, write_volume

SAMPLE = 1024


def generate(path):
    # Every slice is swept at this thickness, and every slice has lung.
    write_volume(path, chest((400, 512, 512), (1.25, 0.7, 0.7)), "RAS")


def patch_by_patch(network, crops, batch_size):
    with reproducible_threads():
        list(parallel_map(torch.no_grad()(network.forward), np.split(crops, len(crops) // batch_size)))


def main(model_file):
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:
        path = Path(folder, "chest.nii")
        apart.submit(generate, path).result()
        model = load(model_file)
        reading, scan = timed(find_scans(path)[0].read)
    scanning, _ = timed(find_nodules, model, scan, str(model.classes_[-1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    cut, lungs = patch_cut(model), find_lungs(scan)
    cells = np.argwhere(lungs.cells)
    patches = cut.patches(scan, scan.grid.to_world(np.random.default_rng(0).choice(cells, SAMPLE) * lungs.block))
    network = model.scorer_.network
    crops = np.stack([centre(patch[..., None] / np.float32(255), network.crop) for patch in patches])
    times = race({size: partial(patch_by_patch, network, crops, size) for size in (8, 32, 128)}, rounds=1)
    print(f"reading {reading:.1f} s, scanning {scanning:.1f} s, peak memory {peak / 1e9:.2f} GB")
    boxes = filter(None, map(lungs.box, range(len(scan.hu))))
    voxels = {"grid": sum((last - first).prod() for first, last in boxes), "mask": len(cells) * lungs.block.prod()}
    for name, n_voxels in voxels.items():
        n_points = n_voxels / (network.stride**2 * cut.pixel(scan).prod())
        seconds = min(times.values()) * n_points / SAMPLE
        print(f"{seconds / scanning:.0f}x patch by patch on the {name} ({seconds:.0f} s for {n_points:,.0f} points)")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
