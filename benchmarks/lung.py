"""Time and peak memory of the main job, through the command line. Usage: lung.py images.csv"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from common import timed

table = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch:
    run, image = Path(scratch, "run"), next(table.parent.rglob("*.jpeg"))
    commands = {
        "--help": ["--help"],
        "train": ["train", table, "--out", run, "--test-fold", "0"],
        "predict one image": ["predict", run, image, "--out", Path(scratch, "one.csv")],
        "predict all": ["predict", run, table, "--out", Path(scratch, "all.csv")],
        "demo": ["demo", "--out", Path(scratch, "demo")],
    }
    for name, arguments in commands.items():
        seconds, _ = timed(subprocess.check_output, [sys.executable, "-m", "coldbelief", *arguments])
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"{name}: {seconds:.1f} s; largest process so far {peak:.2f} GB", flush=True)
