"""The workloads of targets.tsv against every peer, those of calls.c, and short ones under MPI_THREAD_MULTIPLE."""

import csv
from collections.abc import Sequence

import stacks
import standings
from field import Field
from rounds import DISTANCES, LIMIT, Rounds
from stacks import Stack

Targets = dict[str, dict[str, float]]


def read_targets() -> Targets:
    with (stacks.HERE / "targets.tsv").open() as table:
        rows = csv.DictReader(table, delimiter="\t")
        return {row["workload"]: {distance: float(row[distance]) for distance in DISTANCES} for row in rows}


def race(field: Field, entrants: list[Stack], prefixes: Sequence[str]) -> list[str]:
    targets = read_targets()
    # MPI only starts and binds the two processes that find the limits.
    jobs = field.jobs(entrants) | field.jobs([stacks.open_mpi(LIMIT, stacks.OB1)], "limits.c")
    rounds = Rounds(jobs, prefixes, field.rounds, asking_for=list)
    return standings.show("One message", rounds, lambda workload, distance: targets[workload][distance])


def run(field: Field) -> list[str]:
    return race(field, field.peers + field.ours, [])


def run_calls(field: Field) -> list[str]:
    rounds = Rounds(field.jobs(field.peers + field.ours, "calls.c"), [], field.rounds)
    return standings.show("One message, by other calls", rounds)


def run_threads(field: Field) -> list[str]:
    threaded = [stack.within("env", "THREAD_MULTIPLE=1") for stack in field.peers + field.ours]
    rounds = Rounds(field.jobs(threaded), ["latency_8B", "stream_8B"], field.rounds)
    misses = standings.show("One message from one thread, under `MPI_THREAD_MULTIPLE`", rounds)
    rounds = Rounds(field.jobs(threaded, "calls.c"), ["two_threads"], field.rounds)
    return misses + standings.show("One message from two threads, which share their rank's core", rounds)
