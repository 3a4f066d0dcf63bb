"""Cross-validation on one and on two single-threaded Dask workers. Usage: cluster.py FOLDER"""

import sys
from pathlib import Path

from common import timed
from distributed import LocalCluster

from coldbelief import workflows
from coldbelief.data.generated import write_tissue

if __name__ == "__main__":
    folder, seconds = Path(sys.argv[1]), {}
    table = write_tissue(folder / "tissue", 16, 4, 64, 0)
    for n_workers in (1, 2):
        with (
            LocalCluster(
                n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            ) as cluster,
            workflows.machines(cluster=cluster.scheduler_address),
        ):
            # The first, short run lets the workers import their libraries.
            for name, recipe in {
                "first": workflows.Recipe(pretrain_updates=1, epochs=0),
                "timed": workflows.Recipe(pretrain_updates=20, epochs=12),
            }.items():
                out = folder / f"{name}{n_workers}"
                seconds[n_workers] = timed(
                    lambda out=out, recipe=recipe: workflows.crossval(table, out, recipe, folds=4)
                )[0]
    same = len({(folder / f"timed{n}" / "predictions.csv").read_bytes() for n in seconds}) == 1
    print(f"{seconds[1] / seconds[2]:.2f}x: {seconds[1]:.0f} s and {seconds[2]:.0f} s. Equal results: {same}")
