"""Alternating rounds, sorted by the distance between the two cores.

A virtual machine's two cores sometimes share a cache ("near") and sometimes do not ("far"). That changes every figure
severalfold, so stacks are compared only on samples taken at the same distance.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Protocol

from stacks import Sample

DISTANCES = ("near", "far")
# Between the two hops seen in practice, about 75 and 305 ns.
FAR_HOP_NS = 160
FEWEST_SAMPLES = 2
# Where the distance keeps changing, each has about an even chance to give a stack the sample that it lacks.
MOST_TOP_UPS = 8
TOO_FEW = "too few samples at one distance (raise --rounds)"
# A column that is only for information, so a row stands without it.
LIMIT = "limit"


class Runnable(Protocol):
    def run(self, arguments: Sequence[str]) -> list[Sample]: ...


class Rounds:
    """The samples of every job, run in turn `count` times, and then again where a row still lacks some.

    `asking_for` gives the arguments that run only certain workloads."""

    def __init__(
        self,
        jobs: Mapping[str, Runnable],
        arguments: Sequence[str],
        count: int,
        asking_for: Callable[[list[str]], Sequence[str]] | None = None,
    ) -> None:
        self.stacks = list(jobs)
        self.workloads: list[str] = []
        self.hops: dict[str, list[float]] = defaultdict(list)
        self._costs: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for _ in range(count):
            for stack, job in jobs.items():
                self._add(stack, job.run(arguments))
        for _ in range(MOST_TOP_UPS):
            for stack, job in jobs.items():
                if lacking := [workload for workload in self.workloads if self._lacks(stack, workload)]:
                    self._add(stack, job.run(asking_for(lacking) if asking_for else arguments))

    def _add(self, stack: str, samples: list[Sample]) -> None:
        for workload, cost, *hops in samples:
            if workload not in self.workloads:
                self.workloads.append(workload)
            before, after = ("far" if hop > FAR_HOP_NS else "near" for hop in hops)
            if before == after:
                self._costs[workload, before, stack].append(cost)
                self.hops[before].append(hops[0])

    def _lacks(self, stack: str, workload: str) -> bool:
        """Whether it holds up a row that is within reach: the fullest, or one that most stacks have filled."""
        filled = {
            distance: [other for other in self.stacks if len(self._costs[workload, distance, other]) >= FEWEST_SAMPLES]
            for distance in DISTANCES
        }
        enough = min(len(self.stacks) / 2, max(map(len, filled.values())))
        return any(len(stacks) >= enough and stack not in stacks for stacks in filled.values())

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
