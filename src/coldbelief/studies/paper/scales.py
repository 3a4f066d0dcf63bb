"""How much of the paper's work a run does."""

from dataclasses import dataclass, replace

from coldbelief.kernels import kernel_device
from coldbelief.studies.paper.protocol import N_HIDDEN

LONGEST = 10_000


@dataclass(frozen=True)
class Scale:
    """None stands for all of the rows."""

    n_rows: int | None
    n_chains: int | None
    pre: tuple[int, ...]
    longest: int
    checked_width: int
    omitted: float
    exact_width: int
    default_epochs: int
    default_trials: int
    tunes: bool
    draws_unsampled: bool

    def reductions(self) -> list[str]:
        notes = {
            "n_rows": f"{self.n_rows} training rows, with summed gradients scaled up to all of them",
            "n_chains": f"{self.n_chains} chains or reads for CD-1000 and the chip, not one for each row",
            "pre": f"pre-training lengths of {', '.join(map(str, self.pre))} only",
            "longest": f"{self.longest} post-training iterations in place of {LONGEST:,}, so the reading is assumed",
            "checked_width": f"{self.checked_width} hidden units in the check against the exact expectation",
            "omitted": f"states of proven total probability under {self.omitted:g} left out of the exact expectation",
            "exact_width": f"{self.exact_width} hidden units in the layer that equation 1 trains",
            "default_epochs": f"{self.default_epochs} epochs for this library's defaults",
            "default_trials": f"{self.default_trials} trials of those",
            "tunes": "no search for our own Table 1",
            "draws_unsampled": "no curves with the visibles unsampled",
        }
        return [note for name, note in notes.items() if getattr(self, name) != getattr(SCALES["full"], name)]


SCALES = {
    "quick": Scale(
        n_rows=500, n_chains=32, pre=(0, 20, 50), longest=300, checked_width=16, omitted=0, exact_width=12,
        default_epochs=10, default_trials=2, tunes=False, draws_unsampled=False,
    ),
    "default": Scale(
        n_rows=2000, n_chains=256, pre=(0, 20, 50, 100), longest=LONGEST, checked_width=N_HIDDEN, omitted=1e-4,
        exact_width=20, default_epochs=50, default_trials=3, tunes=True, draws_unsampled=True,
    ),
    "full": Scale(
        n_rows=None, n_chains=None, pre=(0, 10, 20, 30, 40, 50, 75, 100), longest=LONGEST, checked_width=N_HIDDEN,
        omitted=0, exact_width=N_HIDDEN, default_epochs=50, default_trials=3, tunes=True, draws_unsampled=True,
    ),
}  # fmt: skip


def scale_named(name: str) -> Scale:
    """On a GPU, the default run can afford whole enumerations at the paper's own width."""
    if name == "default" and kernel_device(2**N_HIDDEN * N_HIDDEN).type == "cuda":
        return replace(SCALES[name], omitted=0, exact_width=N_HIDDEN)
    return SCALES[name]
