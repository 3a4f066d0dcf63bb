"""The figures of the reproduction, and of a search."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from coldbelief.metrics.measures import ACCURACY, Measure
from coldbelief.report.drawing import COLOURS, GREY, as_svg, number_log_axis

_RATES = {"paper": "the paper's rates", "tuned": "our rates"}


@as_svg
def accuracy_curves(rows: dict[str, dict[str, np.ndarray]], pre: Sequence[int], post: Sequence[int]) -> Figure:
    """A row for each table of rates, with accuracies of shape (pre-training lengths, trials, post-training counts)."""
    n_columns = len(rows["paper"])
    figure = Figure((1 + 2.5 * n_columns, 0.6 + 2.3 * len(rows)))
    grid = figure.subplots(len(rows), n_columns, sharex=True, sharey=True, squeeze=False)
    shades = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(post)))
    for panels, (rates, curves) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(f"Test accuracy at {_RATES[rates]}")
        for axes, scores in zip(panels, curves.values(), strict=True):
            axes.axhline(0.1, color=GREY, linewidth=0.6, linestyle="--")
            for count, colour, trials in zip(post, shades, scores.transpose(2, 0, 1), strict=True):
                axes.fill_between(pre, trials.min(axis=1), trials.max(axis=1), color=colour, alpha=0.2, linewidth=0)
                axes.plot(pre, trials.mean(axis=1), color=colour, marker="o", markersize=3, label=str(count))
    for top, bottom, name in zip(grid[0], grid[-1], rows["paper"], strict=True):
        top.set_title(name)
        bottom.set_xlabel("Pre-training iterations")
    grid[0, 0].set_ylim(0, max(0.5, grid[0, 0].get_ylim()[1]))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center", title="Post-training")
    return figure


@as_svg
def search_path(points: Sequence[dict[str, Any]], chosen: dict[str, float], measure: Measure = ACCURACY) -> Figure:
    figure = Figure((11, 2.6))
    for axes, name in zip(figure.subplots(1, len(chosen), sharey=True), chosen, strict=True):
        values, trials = zip(
            *((point["value"], point[measure.plural]) for point in points if point["setting"] == name), strict=True
        )
        axes.plot(values, trials, ".", color=GREY)
        axes.plot(values, np.mean(trials, axis=1), marker="o", color=COLOURS[0])
        axes.axvline(chosen[name], color=COLOURS[1], linewidth=1)
        axes.set(xlabel=name.replace("_", " "), xscale="linear" if "momentum" in name else "log")
        number_log_axis(axes)
    figure.axes[0].set_ylabel(f"Validation {measure.title}")
    return figure
