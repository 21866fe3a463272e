"""Latency and streaming against size: rustmx beside the best peer, its cliffs, and the plots."""

import importlib.util
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import standings
import sweep
import table
from field import OURS, Field
from rounds import DISTANCES, TOO_FEW, Rounds
from stacks import JobError, Stack

KINDS = ("Latency", "Stream")
LEVEL = 0.95
# Above the noise between two sizes of one run.
CLIFF = 0.25
# From here up, the cost of a byte is mostly that of copying it.
COPY_BOUND = 4096


def cliffs(costs: Mapping[int, float]) -> dict[int, float]:
    """The sizes that cost much more than the one before and their extra bytes explain, or much less than that one."""
    found = {}
    for smaller, size in pairwise(costs):
        reference = next((bound for bound in costs if bound >= max(smaller, COPY_BOUND)), max(costs))
        expected = costs[smaller] + (size - smaller) * costs[reference] / reference
        if costs[size] > expected * (1 + CLIFF) or costs[size] * (1 + CLIFF) < costs[smaller]:
            found[size] = costs[size] / costs[smaller] - 1
    return found


def compare(rounds: Rounds, distance: str, kind: int) -> dict[int, tuple[list[str], list[str]]]:
    """For each size that has samples, its cells and its faults."""
    medians = {size: costs for size in sweep.SIZES if (costs := rounds.medians(sweep.workloads(size)[kind], distance))}
    steps = cliffs({size: costs[OURS] for size, costs in medians.items()})
    compared = {}
    for size, costs in medians.items():
        peer = standings.best_peer(costs)
        speed_up = costs[peer] / costs[OURS]
        faults = ["behind"] * (speed_up < LEVEL) + ([f"cliff {steps[size]:+.0%}"] if size in steps else [])
        cells = [table.number(costs[OURS]), table.number(costs[peer]), peer, f"{speed_up:.2f}"]
        compared[size] = [*cells, ", ".join(faults) or table.verdict(True)], faults
    return compared


def show(rounds: Rounds, distance: str) -> list[str]:
    """Returns what fell short."""
    halves = [compare(rounds, distance, kind) for kind in range(len(KINDS))]
    header = ["Size", *(title for kind in KINDS for title in (kind, "Best peer", "Which", "Speed-up", "Verdict"))]
    rows, misses = [], []
    for size in sorted({size for half in halves for size in half}):
        rows.append([sweep.label(size)])
        for workload, half in zip(sweep.workloads(size), halves, strict=True):
            cells, faults = half.get(size, ([table.NOTHING] * 5, []))
            rows[-1] += cells
            misses += [f"{workload} {distance} {fault}" for fault in faults]
    if not rows:
        return []
    aim = (
        f"The target is a speed-up of {LEVEL}, and no cliff: a step of {CLIFF:.0%} that the extra bytes do not explain."
    )
    table.show(f"One message between {distance} cores, in median nanoseconds. {aim}", header, rows)
    return misses


def prepare(folder: Path) -> None:
    """Finds what would stop the plots, before minutes are spent on them."""
    if not importlib.util.find_spec("matplotlib"):
        raise JobError("the plots need matplotlib (Debian's python3-matplotlib)")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"cannot make {folder} for the plots: {error.strerror}") from error


def measure(field: Field, entrants: list[Stack], folder: Path) -> list[str]:
    import plot

    rounds = Rounds(field.jobs(entrants, sweep.PROGRAM), sweep.arguments(sweep.SIZES), field.rounds, sweep.asking_for)
    misses = [miss for distance in DISTANCES if OURS in rounds.stacks for miss in show(rounds, distance)]
    plot.write(rounds, folder)
    unseen = [name for name in rounds.workloads if not any(rounds.medians(name, distance) for distance in DISTANCES)]
    return misses + [f"{len(unseen)} workloads have {TOO_FEW}"] * bool(unseen)


def run(field: Field) -> list[str]:
    prepare(field.options.plot)
    return measure(field, [*field.peers, field.rustmx], field.options.plot)
