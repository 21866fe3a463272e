"""The workloads of targets.tsv against every peer, over shared memory and TCP, and short ones under MPI_THREAD_MULTIPLE."""

import csv
from collections.abc import Sequence

import stacks
import standings
from field import Field
from rounds import LIMIT, Rounds, Runnable
from stacks import Programs, Stack

Targets = dict[str, dict[str, float]]
PROGRAMS = ("workloads.c", "calls.c", "windows.c")
CALLS = ["synchronous", "probed", "persistent", "type_short", "type_once"]
TCP = "tcp"


def read_targets() -> Targets:
    with (stacks.HERE / "targets.tsv").open() as table:
        rows = csv.DictReader(table, delimiter="\t")
        return {row.pop("workload"): {way: float(cell) for way, cell in row.items() if cell != "-"} for row in rows}


def programs(field: Field, entrants: list[Stack]) -> dict[str, Runnable]:
    return {stack.name: Programs([stack.build(field.scratch, source) for source in PROGRAMS]) for stack in entrants}


def race(field: Field, entrants: list[Stack], prefixes: Sequence[str]) -> list[str]:
    targets = read_targets()
    # MPI only starts and binds the two processes that find the limits.
    jobs = programs(field, entrants) | field.jobs([stacks.open_mpi(LIMIT, stacks.OB1)], "limits.c")
    rounds = Rounds(jobs, prefixes, field.rounds, asking_for=list)
    return standings.show("One message", rounds, lambda workload, distance: targets[workload][distance])


def run(field: Field) -> list[str]:
    return race(field, field.peers + field.ours, [])


def run_calls(field: Field) -> list[str]:
    return race(field, field.peers + field.ours, CALLS)


def run_tcp(field: Field) -> list[str]:
    targets = {workload: wanted[TCP] for workload, wanted in read_targets().items() if TCP in wanted}
    rounds = Rounds(programs(field, field.over_tcp), list(targets), field.rounds, asking_for=list)
    return standings.show("One message over TCP on loopback", rounds, lambda workload, _: targets[workload])


def run_threads(field: Field) -> list[str]:
    threaded = [stack.within("env", "THREAD_MULTIPLE=1") for stack in field.peers + field.ours]
    rounds = Rounds(field.jobs(threaded), ["latency_8B", "stream_8B"], field.rounds)
    misses = standings.show("One message from one thread, under `MPI_THREAD_MULTIPLE`", rounds)
    rounds = Rounds(field.jobs(threaded, "calls.c"), ["two_threads"], field.rounds)
    return misses + standings.show("One message from two threads, which share their rank's core", rounds)
