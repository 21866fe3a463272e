"""Alternating rounds, sorted by the distance between the two cores.

A virtual machine's two cores sometimes share a cache ("near") and sometimes do not ("far"). That changes every figure
severalfold, so stacks are compared only on samples taken at the same distance.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Protocol

from stacks import Sample

DISTANCES = ("near", "far")
# Between the two hops seen in practice, about 75 and 305 ns.
FAR_HOP_NS = 160
FEWEST_SAMPLES = 2
TOO_FEW = "too few samples at one distance (raise --rounds)"
# A column that is only for information, so a row stands without it.
LIMIT = "limit"


class Runnable(Protocol):
    def run(self, arguments: Sequence[str]) -> list[Sample]: ...


class Rounds:
    """The samples of every job, run in turn `count` times."""

    def __init__(self, jobs: Mapping[str, Runnable], arguments: Sequence[str], count: int) -> None:
        self.stacks = list(jobs)
        self.workloads: list[str] = []
        self.hops: dict[str, list[float]] = defaultdict(list)
        self._costs: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for _ in range(count):
            for stack, job in jobs.items():
                for workload, cost, *hops in job.run(arguments):
                    if workload not in self.workloads:
                        self.workloads.append(workload)
                    before, after = ("far" if hop > FAR_HOP_NS else "near" for hop in hops)
                    if before == after:
                        self._costs[workload, before, stack].append(cost)
                        self.hops[before].append(hops[0])

    def samples(self, workload: str, stack: str) -> list[float]:
        return [cost for distance in DISTANCES for cost in self._costs[workload, distance, stack]]

    def medians(self, workload: str, distance: str) -> dict[str, float]:
        """Each stack's median cost, or nothing if any has too few samples at this distance."""
        costs = {stack: self._costs[workload, distance, stack] for stack in self.stacks}
        if any(len(seen) < FEWEST_SAMPLES for stack, seen in costs.items() if stack != LIMIT):
            return {}
        return {stack: median(seen) for stack, seen in costs.items() if seen}

    def describe_hops(self) -> str:
        hops = (
            f"{median(self.hops[distance]):.0f} ns when {distance}" for distance in DISTANCES if self.hops[distance]
        )
        return f"A bare cache line crosses in {' and '.join(hops)}."
