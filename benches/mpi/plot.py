"""Draws a sweep as latency.svg and bandwidth.svg."""

from pathlib import Path
from statistics import median

from matplotlib import rcParams
from matplotlib.figure import Figure

import sweep
from rounds import DISTANCES, Rounds
from stacks import JobError

Curves = dict[str, dict[int, sweep.Point]]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = {
    "rustmx": "#D55E00",
    "variant": "#E69F00",
    "ob1": "#0072B2",
    "ucx": "#009E73",
    "ob1/5": "#56B4E9",
    "ucx/5": "#CC79A7",
    "intel": "#555555",
}
TICKS = [8**power for power in range(9)]
CHARTS = (
    ("latency", "Ping-pong latency, lower is better", "µs one way", "log"),
    ("bandwidth", "Streaming bandwidth, higher is better", "GB/s", "linear"),
)


def curves_at(rounds: Rounds, distance: str) -> Curves:
    """The sizes at which every stack has samples at this distance."""
    curves: Curves = {stack: {} for stack in rounds.stacks}
    for size in sweep.SIZES:
        costs = {workload: rounds.medians(workload, distance) for workload in sweep.workloads(size)}
        if all(costs.values()):
            for stack, curve in curves.items():
                curve[size] = sweep.point(size, {workload: cost[stack] for workload, cost in costs.items()})
    return curves


def write(rounds: Rounds, folder: Path) -> None:
    """Draws the distance at which the most sizes were measured."""
    distance = max(DISTANCES, key=lambda distance: len(curves_at(rounds, distance)[rounds.stacks[0]]))
    curves = curves_at(rounds, distance)
    if not any(curves.values()):
        raise JobError("too few samples at one distance to plot (raise --rounds)")
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rustmx"})  # Small files that change only with the data.
    for field, (name, title, unit, scale) in enumerate(CHARTS):
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for stack, curve in curves.items():
            values = [point[field] for point in curve.values()]
            width = 2.5 if stack == "rustmx" else 1.2
            axes.plot(list(curve), values, label=stack, color=COLOURS[stack], linewidth=width)
        axes.set_xscale("log", base=2)
        axes.set_xticks(TICKS, [sweep.label(size) for size in TICKS])
        hop = median(rounds.hops[distance])
        axes.set(title=f"{title} (cache-line hop {hop:.0f} ns)", xlabel="message size", ylabel=unit, yscale=scale)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None})
        print(f"wrote {folder / name}.svg")
