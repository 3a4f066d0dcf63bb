"""The claims of the paper's section 6, each beside what we measured."""

import math
from typing import Any

import numpy as np

from coldbelief.studies.paper.experiments import CHIPS, PAPER_FIGURES, POST, Scale
from coldbelief.studies.trials import interval

# Accuracies within this of each other count as the same.
TOLERANCE = 0.03
_SAME, _MORE = (-TOLERANCE, TOLERANCE), (TOLERANCE, math.inf)


def judge(
    scale: Scale, curves: dict[str, np.ndarray], checks: dict[str, np.ndarray], exactness: list[dict]
) -> list[dict]:
    """A claim holds if our 95% interval lies inside its range, and does not if it lies outside."""
    cd1, cd1000, raw, corrected = (curves[name] for name in ("CD-1", "CD-1000", *CHIPS))
    at_20, at_50, ten, hundred = scale.pre.index(20), scale.pre.index(50), POST.index(10), POST.index(100)
    final, reaches_long = cd1000[-1, :, -1], scale.longest == 10_000
    ratios = [row["errors"]["CD-1000"]["error"] / row["errors"]["CD-1000"]["noise"] for row in exactness]
    rows = []
    # Networks that are all at chance agree with one another whatever their samplers did.
    same, more = (_SAME, _MORE) if final.mean() > 0.1 + TOLERANCE else (None, None)

    def add(claim: str, paper: str, values: Any, wanted: tuple[float, float] | None) -> None:
        rows.append({"claim": claim, "paper": paper, **_verdict(values, wanted)})

    add("CD-1000 is nearly exact: its error, over its sampling noise", "assumed", ratios, (0, 1.5))
    add("CD-2000 adds nothing: its gain over CD-1000", "none of note", checks["CD-2000"] - final, same)
    gain = final - checks["CD-1000 at CD-1's momentum"]
    add("CD-1000 wants less momentum than CD-1: its gain at 0.14 over 0.82", "a gain", gain, more)
    early = cd1[at_50, :, hundred]
    add("CD-1 is at chance after 50 and 100 iterations: its accuracy", "0.10", early, (0, 0.1 + TOLERANCE))
    for name, values in (("train", checks["long, train"]), ("test", checks["long"])):
        figure = PAPER_FIGURES[name]
        near = (figure - TOLERANCE, figure + TOLERANCE) if reaches_long else None
        add(f"CD-1's {name} accuracy after 10,000 post-training iterations", str(figure), values, near)
    gain = cd1000[-1, :, ten] - cd1000[0, :, ten]
    add("CD-1000's pre-training pays after 10 post-training iterations: its gain", "significant", gain, _MORE)
    gain = cd1000[at_50, :, hundred] - early
    add("CD-1000 beats CD-1 after 50 and 100 iterations: its gain", "significant", gain, _MORE)
    for name, chip in (("raw", raw), ("corrected", corrected)):
        add(f"The {name} simulated chip follows CD-1000: its gain", "expected", chip[-1, :, -1] - final, same)
    add("An annealer takes a fraction of the time: a simulation cannot show it", "expected", [math.nan], None)
    gain = raw[at_20, :, hundred] - checks["CD-1, 50 and 800"]
    claim = "The raw simulated chip at 20 and 100 beats CD-1 at 50 and 800 (Adachi and Henderson): its gain"
    add(claim, "a gain", gain, more)
    return rows


def _verdict(values: Any, wanted: tuple[float, float] | None) -> dict[str, Any]:
    ours, verdict = interval(values), "cannot tell"
    if ours and wanted:
        if wanted[0] <= ours["low"] and ours["high"] <= wanted[1]:
            verdict = "holds"
        elif ours["high"] < wanted[0] or ours["low"] > wanted[1]:
            verdict = "does not hold"
    return {"ours": ours, "verdict": verdict}
