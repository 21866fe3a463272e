"""The table of a race: every stack's median, and rustmx's speed-up over the best of the others."""

from collections.abc import Callable, Mapping

import table
from field import OURS, VARIANT
from rounds import DISTANCES, LIMIT, TOO_FEW, Rounds

UNITS = {"nanoseconds": 1, "microseconds": 1e3, "milliseconds": 1e6}

# The speed-up that a workload must reach at a distance.
Target = Callable[[str, str], float]


def level(_workload: str, _distance: str) -> float:
    return 1


def best_peer(costs: Mapping[str, float]) -> str:
    return min((stack for stack in costs if stack not in (OURS, VARIANT, LIMIT)), key=costs.__getitem__)


def show(title: str, rounds: Rounds, target: Target = level, unit: str = "nanoseconds") -> list[str]:
    """Returns what fell short."""
    # Without the hop, every sample counts as near.
    by_distance = any(map(any, rounds.hops.values()))
    judged = OURS in rounds.stacks
    rows, misses = [], [] if rounds.workloads else ["no workload ran"]
    for workload in rounds.workloads:
        medians = {distance: costs for distance in DISTANCES if (costs := rounds.medians(workload, distance))}
        if not medians:
            misses.append(f"{workload} has {TOO_FEW}")
        for distance, costs in medians.items():
            names = [workload, distance] if by_distance else [workload]
            row = [f"`{workload}`", *names[1:]]
            row += [table.number(costs[stack] / UNITS[unit] if stack in costs else None) for stack in rounds.stacks]
            if judged:
                speed_up, wanted = costs[best_peer(costs)] / costs[OURS], target(workload, distance)
                row += [f"{speed_up:.2f}", f"{wanted:.2f}", table.verdict(speed_up >= wanted)]
                misses += [f"{' '.join(names)} {speed_up:.3f}<{wanted:g}"] * (speed_up < wanted)
            rows.append(row)
    header = ["Workload", *["Cores"] * by_distance, *rounds.stacks, *["Speed-up", "Target", "Verdict"] * judged]
    hops = f" {rounds.describe_hops()}" if by_distance else ""
    table.show(f"{title}, in median {unit}.{hops}", header, rows)
    return misses
