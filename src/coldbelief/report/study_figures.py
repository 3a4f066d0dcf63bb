"""The figures that reports of every task share: decision curves, and the columns that matter."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from coldbelief.report.drawing import BASELINE_STYLES, COLOURS, GREY, as_svg, short

N_SETS = 12
_PANELS_ACROSS = 3


def shared_figures(metrics: dict[str, Any]) -> dict[str, str]:
    """Draw those for which the study has results, and return their SVG text by name."""
    figures = {}
    if metrics["decision_curves"]:
        figures["decision_curves"] = decision_curves(metrics["decision_curves"], "horizons" in metrics)
    if metrics["importance"] and any(each["rise"] > 0 for each in metrics["importance"]["sets"]):
        figures["importance"] = importance(metrics["importance"])
    return figures


@as_svg
def decision_curves(curves: dict[str, Any], at_horizons: bool) -> Figure:
    """Draw a panel for each horizon, or for each class."""
    across = min(len(curves), _PANELS_ACROSS)
    down = -(-len(curves) // across)
    figure = Figure((11, 3.5 * down))
    for panel, (name, curve) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(down, max(across, 2), panel)
        thresholds, benefits = curve["thresholds"], dict(curve["net_benefit"])
        model, everyone = benefits.pop("model"), benefits.pop("all")
        axes.plot(thresholds, model, color=COLOURS[0], label="model", zorder=3)
        for (baseline, own), style in zip(benefits.items(), BASELINE_STYLES, strict=False):
            axes.plot(thresholds, own, style, color=GREY, label=baseline.replace("_", " "))
        axes.plot(thresholds, everyone, color=COLOURS[1], linewidth=0.8, label="act on all")
        axes.axhline(0, color="black", linewidth=0.6, label="act on none")
        top = max(*model, *everyone, 0.01)
        title = f"An event by time {name}" if at_horizons else short(name, 40)
        axes.set(xlabel="Threshold probability", ylabel="Net benefit", title=title, xlim=(0, 1))
        axes.set_ylim(-0.15 * top, 1.08 * top)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=6)
    return figure


@as_svg
def importance(found: dict[str, Any]) -> Figure:
    sets = [each for each in found["sets"][:N_SETS] if each["rise"] > 0]
    figure = Figure((11, 0.9 + 0.28 * len(sets)))
    axes = figure.subplots()
    places = np.arange(len(sets))
    axes.barh(places, [each["rise"] for each in sets], 0.65, color=COLOURS[5])
    axes.hlines(places, *np.transpose([each["range"] for each in sets]), color="black", linewidth=0.8)
    axes.axvline(0, color=GREY, linewidth=0.6)
    axes.set_yticks(places, [_name_of(each["columns"]) for each in sets])
    axes.invert_yaxis()
    axes.set_xlabel(f"Rise in {found['loss']} when shuffled")
    return figure


def _name_of(columns: list[str]) -> str:
    return short(columns[0], 72) + (f" and {len(columns) - 1} more" if len(columns) > 1 else "")
