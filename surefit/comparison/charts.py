"""Draw the charts of the comparison page, as SVG images that are embedded in the page."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from surefit.comparison import wording
from surefit.comparison.intervals import Difference, Measure, Score
from surefit.output.monitor import read_metrics

COLOURS = {"better": "#146c3a", "worse": "#b3261e", "unclear": "#565c66"}
BLUE, ORANGE = "#1f5fbf", "#a85400"
WIDTH = 4.4  # inches; on a phone, the text of a wider chart would be too small
MOST_POINTS, FEWEST_FOR_A_LINE, LONGEST_NAME = 200, 5, 28
# Text stays text, so that the browser draws it with its own fonts, which cover Hangul. Math is switched off,
# since a dollar sign in a model's name starts no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _as_address(figure: Figure) -> str:
    """The figure as a data: URL."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


@matplotlib.rc_context(_STYLE)
def intervals(names: list[str], measure: Measure, of_differences: bool) -> str:
    """A dot for each model, on a bar that spans its likely range."""
    values: Sequence[Score | Difference] = measure.differences if of_differences else measure.scores
    if of_differences:
        names = names[1:]  # the first model is the baseline
    figure = Figure(figsize=(WIDTH, 0.65 + 0.55 * len(values)), layout="constrained")
    axes = figure.subplots()
    for line, (name, each) in enumerate(zip(names, values, strict=True)):
        colour = COLOURS[getattr(each, "verdict", "unclear")] if of_differences else BLUE
        axes.plot([each.low, each.high], [line, line], color=colour, linewidth=3, solid_capstyle="butt")
        axes.plot(each.value, line, "o", color=colour)
        for end, side, gap in ((each.low, "right", -5), (each.high, "left", 5)):
            text = wording.number(end, measure, signed=of_differences)
            axes.annotate(
                text, (end, line), (gap, 0), textcoords="offset points", ha=side, va="center", size=9
            )
        if len(name) > LONGEST_NAME:
            name = f"…{name[-LONGEST_NAME:]}"
        label = f"{name}: {wording.number(each.value, measure, signed=of_differences)}"
        axes.text(
            0, line - 0.3, label, transform=axes.get_yaxis_transform(), backgroundcolor="white", zorder=1.5
        )
    if of_differences:
        axes.axvline(0, color="black", linewidth=0.8, zorder=1)
    axes.margins(x=0.22)
    axes.locator_params("x", nbins=5)
    axes.set(ylim=(len(values) - 0.65, -0.7), yticks=[])
    axes.set_xlabel("difference; 0 means no change" if of_differences else "score")
    axes.spines["left"].set_visible(False)
    return _as_address(figure)


@matplotlib.rc_context(_STYLE)
def losses(home: Path) -> str | None:
    """A chart of the losses of the run in this folder, or None if the run logged none."""
    logged = read_metrics(home)
    figure = Figure(figsize=(WIDTH, 2.8), layout="constrained")
    axes = figure.subplots()
    for key, label, colour in (("loss", "training", BLUE), ("eval_loss", "held out", ORANGE)):
        points = [(row["step"], row[key]) for row in logged if "step" in row and row.get(key) is not None]
        if not points:
            continue
        means = np.array([part.mean(0) for part in np.array_split(points, min(MOST_POINTS, len(points)))])
        if len(points) < FEWEST_FOR_A_LINE:
            style = "o"  # a line through so few points would suggest values that were never measured
        elif key == "loss":
            style = "-"
        else:
            style = "o-"
        label += f": {points[0][1]:.3g} at first, {points[-1][1]:.3g} at the end"
        axes.plot(*means.T, style, color=colour, label=label, markersize=5)
    if not axes.lines:
        return None
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper left", frameon=False)
    return _as_address(figure)
