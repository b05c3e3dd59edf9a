"""The share of requests within the limits, against load."""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.serving.results import Results
from benchmarks.serving.rows import PASSING_SHARE

# Mid-tones on no background, which read on both light and dark pages.
GREY = "#7d8590"
COLORS = ["#2f81f7", "#2da44e", "#db6d28", "#a371f7", "#db61a2"]
STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor"], GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "svg.fonttype": "none",
    "svg.hashsalt": "baton",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
}
NAMES = {"split": "Baton, split", "colocated": "Baton, colocated"}


@matplotlib.rc_context(STYLE)
def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7.2, 3.2), layout="constrained")
    axes = figure.subplots()
    markers = itertools.cycle("os^vDP")
    for name, color in zip(results.about["contenders"], itertools.cycle(COLORS)):
        sweeps = results.grouped("goodput", name, "setting")
        for (setting, sweep), dashes in zip(sweeps.items(), itertools.cycle(["-", "--", ":"])):
            rates, shares = zip(
                *sorted((one.rate, one.figures["share"]) for one in sweep), strict=True
            )
            label = f"{NAMES.get(name, name)} {setting}".strip()
            style = {"color": color, "linestyle": dashes, "marker": next(markers)}
            axes.plot(rates, shares, label=label, fillstyle="none", **style)
    axes.axhline(PASSING_SHARE, color=GREY, linewidth=0.8, linestyle=(0, (6, 4)), zorder=0)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(ticks := results.about["rates"][::2], [f"{rate:g}" for rate in ticks])
    axes.set_yticks([0, 0.25, 0.5, 0.75, PASSING_SHARE, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="Load, requests/s", ylabel="Requests within the limits", ylim=(0, 1.04))
    figure.legend(loc="outside right center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, transparent=True, metadata={"Date": None})
