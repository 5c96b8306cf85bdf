"""Figures, drawn without a display."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def _axes(title: str, x: str, y: str, size: tuple[float, float] = (5.6, 3.8)) -> tuple[Figure, Any]:
    figure = Figure(size, dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, fontsize=9, wrap=True, parse_math=False)
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def invented_against_recall(rows: Mapping[str, Mapping[str, float]], title: str) -> Figure:
    """The bars are the intervals of each method's change from the first row."""
    figure, axes = _axes(title, "recall, %", "invented objects per 100 descriptions", (7.2, 4.6))
    plain = next(iter(rows.values()))
    for label, row in rows.items():
        (point,) = axes.plot(row["recall"], row["invented"], "o", label=f"{label} ({row['words']:.0f} words)")
        if "recall_change_low" in row:
            recall, invented = (
                [plain[name] + row[f"{name}_change_{end}"] for end in ("low", "high")]
                for name in ("recall", "invented")
            )
            axes.hlines(row["invented"], *recall, point.get_color(), alpha=0.35)
            axes.vlines(row["recall"], *invented, point.get_color(), alpha=0.35)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8, frameon=False)
    return figure


def frontier(name: str, plain: Mapping[str, float], trials: Sequence[Mapping[str, Any]]) -> Figure:
    """Without labels, there is only fluency to draw."""
    x, y = ("recall", "invented") if "recall" in plain else ("words", "repeats")
    figure, axes = _axes(f"{name}: tuning trials (a cross broke a limit)", x, y)
    axes.plot(plain[x], plain[y], "ks")
    axes.annotate(" plain", (plain[x], plain[y]))
    for number, trial in enumerate(trials, 1):
        place = trial["scores"][x], trial["scores"][y]
        axes.plot(*place, "xC3" if trial["broke"] else "oC0")
        axes.annotate(f" {number}", place)
    return figure


def fixation_histogram(counts: np.ndarray, tau: int | None) -> Figure:
    verdict = f"τ = {tau}" if tau else "no valley, so no sinks"
    figure, axes = _axes(f"Fixation of the most attended image tokens: {verdict}", "layers that read as Ŝ", "tokens")
    axes.bar(range(len(counts)), counts)
    if tau:
        axes.axvline(tau - 0.5, color="C3")
    return figure


def head_map(nvar: np.ndarray, chosen: np.ndarray) -> Figure:
    figure, axes = _axes("NVAR, with a dot on each chosen head", "layer", "head")
    figure.colorbar(axes.imshow(np.ma.masked_less(nvar.T, 0), aspect="auto", origin="lower"))
    axes.plot(*chosen.T, ".w", markersize=3)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def mentions(measure: str, true: np.ndarray, false: np.ndarray) -> Figure:
    figure, axes = _axes(f"{measure} of the chosen heads at first mentions", measure, "density")
    bins = np.histogram_bin_edges(np.concatenate([true, false]), 20)
    for label, values in {"true": true, "false": false}.items():
        if len(values):
            axes.hist(values, bins, density=True, alpha=0.55, label=f"{label} ({len(values)})")
    axes.legend(frameon=False)
    return figure


def sink_places(counts: np.ndarray) -> Figure:
    figure, axes = _axes("Where the sinks are", "image token", "photos")
    axes.stairs(counts, fill=True)
    return figure
