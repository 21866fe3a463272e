"""What an open, idle card adds to the 8-byte latency of shm."""

import re

import stacks
import table
from field import Field
from rounds import DISTANCES, TOO_FEW, Rounds
from stacks import Job, JobError

WORKLOAD = "latency_8B"
MOST_ADDED = 0.10


def opened(job: Job) -> list[str]:
    """The RDMA transports that a rank says it opened."""
    said = stacks.execute(["env", "OMPI_MCA_mtl_rustmx_verbose=1", *job.command, stacks.NO_WORKLOAD]).stderr
    return sorted(set(re.findall(r"opened (\w+) on mlx5_0", said)))


def run(field: Field) -> list[str]:
    # A card that waits for steps sleeps. Both jobs run under it, since its library wraps every progress call.
    stack = field.rustmx.on_model("--step", "manual")
    jobs = field.jobs([stack.within("env", "HCA_MODEL_DEVICES=none").named("alone"), stack.named("with card")])
    transports = opened(jobs["with card"])
    if opened(jobs["alone"]) or not transports:
        raise JobError("mtl_rustmx_verbose must show the card open in one job, and only in that one")
    rounds = Rounds(jobs, [WORKLOAD], field.rounds)
    rows, misses = [], []
    for distance in DISTANCES:
        if costs := rounds.medians(WORKLOAD, distance):
            added = costs["with card"] / costs["alone"] - 1
            judged = [f"{added:+.1%}", f"under {MOST_ADDED:.0%}", table.verdict(added < MOST_ADDED)]
            rows.append([distance, *map(table.number, costs.values()), *judged])
            misses += [f"{distance} {added:+.1%}"] * (added >= MOST_ADDED)
    title = f"`{WORKLOAD}` on shm in median nanoseconds, with {' and '.join(transports)} open on the software card."
    table.show(title, ["Cores", "shm alone", "With the card", "Added", "Target", "Verdict"], rows)
    return misses if rows else [TOO_FEW]
