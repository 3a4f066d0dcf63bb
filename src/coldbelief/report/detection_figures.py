"""The figures of a report on whole scans."""

import numpy as np
from matplotlib.figure import Figure

from coldbelief.metrics.froc import RATES
from coldbelief.report.diagnosis_figures import annealer
from coldbelief.report.drawing import COLOURS, as_svg, number_log_axis
from coldbelief.studies.scan_results import ScanResult


def draw_all(result: ScanResult) -> dict[str, str]:
    """Draw every figure, and return its SVG text by name. Without nodules there is no curve."""
    figures = {"froc": froc(result)} if result.metrics["test"]["n_nodules"] else {}
    if any("beta" in layer["history"] for layer in result.model.pretraining_):
        figures["annealer"] = annealer(result.model.pretraining_)
    return figures


@as_svg
def froc(result: ScanResult) -> Figure:
    scores, curve = result.metrics["test"], result.tables["froc.csv"]
    figure = Figure((6.5, 3.6))
    axes = figure.subplots()
    rates = np.geomspace(RATES[0], RATES[-1], 600)
    axes.plot(rates, np.interp(rates, curve["false_hits_a_scan"], curve["sensitivity"]), color=COLOURS[0])
    names = [f"sensitivity_at_{rate:g}" for rate in RATES]
    axes.plot(RATES, [scores[name] for name in names], "o", color=COLOURS[0], ms=4, clip_on=False)
    if scores["intervals"][names[0]]:
        lows, highs = np.transpose([scores["intervals"][name] for name in names])
        axes.fill_between(RATES, lows, highs, color=COLOURS[0], alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    number_log_axis(axes)
    axes.set(xlabel="False hits a scan", ylabel="Sensitivity", ylim=(0, 1.02), title="FROC")
    return figure
