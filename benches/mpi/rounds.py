"""Alternating rounds, sorted by the distance between the two cores.

A virtual machine's two cores sometimes share a cache ("near") and sometimes do not ("far"). That changes every figure
severalfold, so stacks are compared only on samples taken at the same distance.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from stacks import Job

DISTANCES = ("near", "far")
# Between the two hops seen in practice, about 75 and 305 ns.
FAR_HOP_NS = 160
FEWEST_SAMPLES = 2


class Rounds:
    """The samples of every job, run in turn `count` times."""

    def __init__(self, jobs: Mapping[str, Job], arguments: Sequence[str], count: int) -> None:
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

    def medians(self, workload: str, distance: str) -> dict[str, float]:
        """Each stack's median cost, or nothing if any has too few samples at this distance."""
        costs = {stack: self._costs[workload, distance, stack] for stack in self.stacks}
        if min(map(len, costs.values())) < FEWEST_SAMPLES:
            return {}
        return {stack: median(seen) for stack, seen in costs.items()}
