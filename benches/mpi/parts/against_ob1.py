"""Start-up, collectives and whole applications, none of which may be slower than on ob1."""

import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import stacks
import standings
from field import Field
from rounds import Rounds
from stacks import JobError, Sample, Stack

sys.path.append(str(stacks.ROOT / "tests/outside"))
import applications

CROWD = 8


def entrants(field: Field) -> list[Stack]:
    # Open MPI opens every BTL that it is allowed, whoever carries the messages, so both get the same list.
    ours = (stack.within("env", f"OMPI_MCA_btl={stacks.LOCAL_BTLS}") for stack in field.ours)
    return [stacks.open_mpi("ob1", stacks.OB1), *ours]


def crowded(field: Field) -> list[Stack]:
    cores = ",".join(map(str, stacks.cores()[:2]))
    return [stack.unbound(CROWD, yielding=True).within("taskset", "--cpu-list", cores) for stack in entrants(field)]


def on_two_and_crowded(field: Field, source: str, title: str, unit: str) -> list[str]:
    misses = []
    for place, stacks_there, arguments in (
        ("2 ranks", entrants(field), []),
        (f"{CROWD} ranks that share two cores", crowded(field), ["--no-hop"]),
    ):
        rounds = Rounds(field.jobs(stacks_there, source), arguments, field.rounds)
        misses += [f"{miss} on {place}" for miss in standings.show(f"{title} on {place}", rounds, unit=unit)]
    return misses


def run_startup(field: Field) -> list[str]:
    return on_two_and_crowded(field, "lifetime.c", "`MPI_Init` to `MPI_Finalize`", "milliseconds")


def run_collectives(field: Field) -> list[str]:
    return on_two_and_crowded(field, "collectives.c", "One collective", "nanoseconds")


@dataclass(frozen=True)
class Applications:
    """The outside suites of these names, each timed from the start of mpirun to its end, and then checked."""

    stack: Stack

    def run(self, arguments: Sequence[str]) -> list[Sample]:
        samples = []
        for test in (test for suite in arguments for test in applications.SUITES[suite]()):
            with tempfile.TemporaryDirectory() as name:
                job = self.stack.job(*map(str, test.prepare(Path(name))))
                start = time.monotonic_ns()
                output = stacks.execute(job.command, Path(name)).stdout
                samples.append(Sample(test.name, time.monotonic_ns() - start, 0, 0))
                if not test.check(output, Path(name)):
                    raise JobError(f"{output[-2000:]}\n{test.name} gave a wrong result on {self.stack.name}")
        return samples


def run_applications(field: Field) -> list[str]:
    rounds = Rounds({stack.name: Applications(stack) for stack in entrants(field)}, ["lammps", "hpcc"], field.rounds)
    return standings.show("A whole checked job on 2 ranks", rounds, unit="milliseconds")
