"""The claims of the paper's section 6, each beside what we measured."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from coldbelief.inference.trials import Outcome
from coldbelief.metrics.intervals import interval
from coldbelief.studies.paper.experiments import PAPER_FIGURES, POST, TUNED_AT, Measured
from coldbelief.studies.paper.protocol import CHIPS, EQUATION_1, TABLE_1, UNSAMPLED
from coldbelief.studies.paper.scales import LONGEST, Scale

# Accuracies within this of each other count as the same.
TOLERANCE = 0.03
_SAME, _MORE, _CHANCE = (-TOLERANCE, TOLERANCE), (TOLERANCE, math.inf), (0, 0.1 + TOLERANCE)


class _Claim(NamedTuple):
    """``wanted`` is the range that the claim puts ``values`` in, or None if these trials cannot test it."""

    claim: str
    paper: str
    values: Any = math.nan
    wanted: tuple[float, float] | None = None

    def verdict(self) -> dict[str, Any]:
        """It holds if our 95% interval lies inside its range, and does not if it lies outside."""
        ours, verdict = interval(self.values), "cannot tell"
        if ours and self.wanted:
            if self.wanted[0] <= ours["low"] and ours["high"] <= self.wanted[1]:
                verdict = "holds"
            elif ours["high"] < self.wanted[0] or ours["low"] > self.wanted[1]:
                verdict = "does not hold"
        return {"ours": ours, "verdict": verdict}

    def row(self, tuned: "_Claim | None" = None) -> dict[str, Any]:
        return {"claim": self.claim, "paper": self.paper, **self.verdict(), "tuned": tuned and tuned.verdict()}


def judge(scale: Scale, exactness: list[Outcome], paper: Measured, tuned: Measured | None) -> list[dict[str, Any]]:
    """A row for each claim, at the paper's rates. Its ``tuned`` is the same at our own, where that applies."""
    ratios = [row["errors"]["CD-1000"]["error"] / row["errors"]["CD-1000"]["noise"] for row in exactness]
    rows = [_Claim("CD-1000 is nearly exact: its error, over its sampling noise", "assumed", ratios, (0, 1.5)).row()]
    for name in TABLE_1:
        claim = _Claim(f"Table 1 has the best rates for {name}: what ours gain", "optimal")
        if tuned:
            at = scale.pre.index(TUNED_AT[0]), slice(None), POST.index(TUNED_AT[1])
            gain = tuned.curves["figure6"][name][at] - paper.curves["figure6"][name][at]
            claim = claim._replace(values=gain, wanted=(-1, TOLERANCE))
        rows.append(claim.row())
    again = {each.claim: each for each in _claims_on_accuracy(scale, tuned)} if tuned else {}
    rows += [each.row(again.get(each.claim)) for each in _claims_on_accuracy(scale, paper)]
    return [*rows, _Claim("An annealer takes a fraction of the time: a simulation cannot show it", "expected").row()]


def _claims_on_accuracy(scale: Scale, measured: Measured) -> Iterator[_Claim]:
    curves, narrow, checks = measured.curves["figure6"], measured.curves["equation1"], measured.checks
    at_20, at_50, ten, hundred = scale.pre.index(20), scale.pre.index(50), POST.index(10), POST.index(100)
    cd1000, early = curves["CD-1000"], curves["CD-1"][at_50, :, hundred]
    final = cd1000[-1, :, -1]

    def compare(claim: str, paper: str, one: Any, other: Any, wanted: tuple[float, float]) -> _Claim:
        # Networks that are both at chance agree with one another whatever their samplers did.
        return _Claim(claim, paper, one - other, wanted if max(one.mean(), other.mean()) > _CHANCE[1] else None)

    exact, sampled = (narrow[name][-1, :, -1] for name in (EQUATION_1, "CD-1000"))
    yield compare("Equation 1 itself adds nothing: its gain over CD-1000", "assumed", exact, sampled, _SAME)
    yield compare("CD-2000 adds nothing: its gain over CD-1000", "none of note", checks["CD-2000"], final, _SAME)
    claim = "CD-1000 wants less momentum than CD-1: its gain at 0.14 over 0.82"
    yield compare(claim, "a gain", checks["low momentum"], checks["high momentum"], _MORE)
    yield _Claim("CD-1 is at chance after 50 and 100 iterations: its accuracy", "0.10", early, _CHANCE)
    for name, values in (("train", checks["long, train"]), ("test", checks["long"])):
        figure = PAPER_FIGURES[name]
        near = (figure - TOLERANCE, figure + TOLERANCE) if scale.longest == LONGEST else None
        yield _Claim(f"CD-1's {name} accuracy after {LONGEST:,} post-training iterations", str(figure), values, near)
    gain = cd1000[-1, :, ten] - cd1000[0, :, ten]
    yield _Claim("CD-1000's pre-training pays after 10 post-training iterations: its gain", "significant", gain, _MORE)
    claim = f"CD-1000 improves with more pre-training: its gain at {scale.pre[-1]} over 20"
    yield _Claim(claim, "noticeable", final - cd1000[at_20, :, -1], _MORE)
    gain = cd1000[at_50, :, hundred] - early
    yield _Claim("CD-1000 beats CD-1 after 50 and 100 iterations: its gain", "significant", gain, _MORE)
    if scale.draws_unsampled:
        unsampled = measured.curves["unsampled"][UNSAMPLED[1]][:, :, -1]
        claim = f"With the visibles unsampled, more pre-training helps CD-1000: its gain at {scale.pre[-1]} over 20"
        yield _Claim(claim, "noticeable", unsampled[-1] - unsampled[at_20], _MORE)
        claim = "With the visibles unsampled, CD-1000 beats CD-1 at the same rates: its gain in the longest run"
        yield _Claim(claim, "significant", unsampled[-1] - checks["CD-1 unsampled, at CD-1000's rates"], _MORE)
    for kind, name in zip(("raw", "corrected"), CHIPS, strict=True):
        chip = curves[name]
        yield compare(f"The {kind} simulated chip follows CD-1000: its gain", "expected", chip[-1, :, -1], final, _SAME)
        claim = f"The {kind} simulated chip at 20 and 100 beats CD-1 at 50 and 800 (Adachi and Henderson): its gain"
        yield compare(claim, "a gain", chip[at_20, :, hundred], checks["CD-1, 50 and 800"], _MORE)
