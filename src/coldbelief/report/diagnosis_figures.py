"""The figures of a classification report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.imaging.formatting import as_floats
from coldbelief.report.drawing import BASELINE_STYLES, COLOURS, GREY, as_svg, short
from coldbelief.report.study_figures import shared_figures
from coldbelief.studies.results import Result
from coldbelief.tasks.diagnosis import probabilities_of

N_MISTAKES = 12
_SQUARE = (3.7, 3.5)
_MOST_LABELS = 12
_DIAGNOSTICS = {
    "beta": "Inverse temperature of the reads",
    "broken_chains": "Share of chains broken",
    "effective_share": "Effective sample share",
    "disagreement": "Audit: standard errors apart",
}


class Mistake(NamedTuple):
    path: str
    label: str
    prediction: str
    confidence: float
    picture: np.ndarray | None


def page_values(result: Result) -> dict[str, Any]:
    """Return what the template needs beyond the result and the figures."""
    return {"mistakes": _worst_mistakes(result)}


def draw_all(result: Result) -> dict[str, str]:
    """Draw every figure, and return its SVG text by name."""
    model = result.model
    figures = {"roc": roc(result), "confusion": confusion(result), "calibration": calibration(result)}
    if isinstance(model, ConvDBNClassifier):
        start = "After pre-training" if model.pretraining_ else "Random start"
        figures["filters"] = filters({start: model.pretrained_filters_, "After fine-tuning": model.filters_})
    if any("beta" in layer["history"] for layer in model.pretraining_):
        figures["annealer"] = annealer(model.pretraining_)
    return figures | shared_figures(result.metrics)


def _worst_mistakes(result: Result) -> list[Mistake]:
    """Pick the most confident wrong predictions, at most one from a group."""
    facts, table, _ = result.scored
    called = table["prediction"].to_numpy()
    columns = pd.Index(result.metrics["classes"]).get_indexer(called)
    rows = facts.assign(called=called, confidence=probabilities_of(table)[np.arange(len(called)), columns])
    wrong = rows[called != rows["label"]].sort_values("confidence", ascending=False, kind="stable")
    return [
        Mistake(row["path"], row["label"], row["called"], row["confidence"], _picture(result, index))
        for index, row in wrong.drop_duplicates("group").head(N_MISTAKES).iterrows()
    ]


def _picture(result: Result, row: int) -> np.ndarray | None:
    if result.images is None:
        return None
    black, white = result.model.levels_ if isinstance(result.model, ConvDBNClassifier) else (0, 1)
    return ((as_floats(result.images[row]) - black) / (white - black)).clip(0, 1)


def _scored(result: Result) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return the true classes by number, the model's probabilities, and each baseline's."""
    facts, table, baselines = result.scored
    truth = pd.Index(result.metrics["classes"]).get_indexer(facts["label"])
    return truth, probabilities_of(table), {name: probabilities_of(each) for name, each in baselines.items()}


@as_svg
def roc(result: Result) -> Figure:
    figure = Figure(_SQUARE)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6)
    classes, curves = result.metrics["classes"], {}
    truth, predicted, baselines = _scored(result)
    for index, name in enumerate(classes):
        is_class = truth == index
        if result.metrics["positive"] in (None, name) and 0 < is_class.sum() < len(is_class):
            colour = COLOURS[index % len(COLOURS)]
            for baseline, style in zip(baselines.values(), BASELINE_STYLES, strict=False):
                axes.plot(*roc_curve(is_class, baseline[:, index])[:2], style, color=colour, linewidth=1)
            (line,) = axes.plot(*roc_curve(is_class, predicted[:, index])[:2], color=colour)
            curves[line] = f"{short(name)} ({result.metrics['test']['by_class'][name]['auc']:.3f})"
    if 0 < len(curves) <= _MOST_LABELS:
        axes.legend(curves.keys(), curves.values(), loc="lower right", title="AUC")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", title="ROC")
    return figure


@as_svg
def confusion(result: Result) -> Figure:
    counts = np.array(result.metrics["test"]["confusion"])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    figure = Figure(_SQUARE)
    axes = figure.subplots()
    axes.pcolormesh(*[np.arange(len(counts))] * 2, shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if len(counts) <= _MOST_LABELS:
        names = [short(name, 20) for name in result.metrics["classes"]]
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_yticks(range(len(names)), names, rotation=45 if len(names) < 5 else 0)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=min(9, 55 / len(counts)))
    axes.set(xlabel="Predicted", ylabel="True", title="Confusion")
    return figure


@as_svg
def calibration(result: Result) -> Figure:
    figure = Figure(_SQUARE)
    axes, histogram = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6)
    classes, positive = result.metrics["classes"], result.metrics["positive"]
    truth, predicted, baselines = _scored(result)
    shown = [classes.index(positive)] if positive else list(range(len(classes)))
    outcomes = (truth[:, None] == shown).ravel()
    edges = np.linspace(0, 1, 6 if len(truth) < 1000 else 11)
    styles = dict(zip(baselines, BASELINE_STYLES, strict=False))
    for name, probabilities in {**baselines, "model": predicted}.items():
        stated = probabilities[:, shown].ravel()
        counts, sums, hits = (
            np.histogram(stated, edges, weights=weights)[0] for weights in (None, stated, outcomes * 1.0)
        )
        used, style = (
            counts > 0,
            {"color": COLOURS[0]} if name == "model" else {"color": GREY, "linestyle": styles[name]},
        )
        axes.plot(
            sums[used] / counts[used],
            hits[used] / counts[used],
            marker="o",
            ms=3,
            label=name.replace("_", " "),
            **style,
        )
    histogram.bar_label(histogram.bar(edges[:-1], counts, edges[1] * 0.95, align="edge", color=COLOURS[5]), size=6)
    histogram.set(xlabel="Predicted probability", ylabel="Count", yticks=[], ylim=(0, 1.4 * counts.max()))
    axes.set(ylabel="Observed share", title="Calibration")
    axes.legend(loc="upper left")
    return figure


@as_svg
def filters(stages: dict[str, np.ndarray]) -> Figure:
    """Each stage has shape (filters, height, width, channels)."""
    figure = Figure((11, 2.4))
    for axes, (title, bank) in zip(figure.subplots(1, len(stages)), stages.items(), strict=True):
        bank = bank[:108] / np.abs(bank[:108]).max(axis=(1, 2, 3), keepdims=True).clip(1e-12) / 2 + 0.5
        across = max(8, int(np.ceil(np.sqrt(3 * len(bank)))) // 4 * 4)
        tiles = np.pad(bank, ((0, -len(bank) % across), (0, 1), (0, 1), (0, 0)), constant_values=1)
        sheet = np.vstack([np.hstack(list(row)) for row in tiles.reshape(-1, across, *tiles.shape[1:])])
        axes.imshow(np.broadcast_to(sheet, (*sheet.shape[:2], 3)), interpolation="nearest")
        axes.set_title(title)
        axes.set_axis_off()
    return figure


@as_svg
def annealer(layers: Sequence[dict[str, Any]]) -> Figure:
    figure = Figure((11, 2.5))
    panels = figure.subplots(1, len(_DIAGNOSTICS))
    for axes, (name, title) in zip(panels, _DIAGNOSTICS.items(), strict=True):
        for number, layer in enumerate(layers, 1):
            if name in layer["history"]:
                axes.plot(layer["history"][name], linewidth=0.8, label=f"layer {number}")
        axes.set(title=title, xlabel="Update", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure
