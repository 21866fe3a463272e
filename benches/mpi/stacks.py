"""The MPI stacks that can be raced, and how to build and run a program on each."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = (ROOT / (os.environ.get("CARGO_TARGET_DIR") or "target")).resolve()
COMPONENT = Path(os.environ.get("RUSTMX_COMPONENT_DIR") or TARGET / "component").resolve() / "mca_mtl_rustmx.so"
ISOLATED = str(ROOT / "scripts/isolated")
ENV = {"OMPI_CC": "cc"} | os.environ | {"CARGO_TARGET_DIR": str(TARGET)}
# The slowest peer needs about 20 seconds for all the workloads.
JOB_SECONDS = 120

LOCAL_BTLS = "self,vader"
RUSTMX = ["--mca", "pml", "cm", "--mca", "mtl", "rustmx"]
OB1 = ["--mca", "pml", "ob1", "--mca", "btl", LOCAL_BTLS]
# Without a card, Open MPI takes UCX only when told that any transport and device will do.
ANY_UCX = ["--mca", "pml", "ucx", "--mca", "opal_common_ucx_tls", "any", "--mca", "opal_common_ucx_devices", "any"]
UCX = [*ANY_UCX, "--mca", "osc", "ucx", "-x", "UCX_TLS=sm,self"]
OB1_TCP = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]
UCX_TCP = [*ANY_UCX, "--mca", "osc", "ucx", "-x", "UCX_TLS=tcp,self", "-x", "UCX_NET_DEVICES=lo"]
# A prefix that begins no workload's name, so that a job only starts and ends.
NO_WORKLOAD = "none"
MLX5 = ("rc_mlx5", "dc_mlx5", "ud_mlx5")


class Sample(NamedTuple):
    """One line from a timed program, in nanoseconds."""

    workload: str
    cost: float
    hop_before: float
    hop_after: float


class JobError(Exception):
    """A compiler or a job failed."""


@dataclass(frozen=True)
class Stack:
    """An MPI library with one choice of point-to-point layer."""

    name: str
    compiler: list[str]
    launcher: list[str]
    # The launcher's options that say how many ranks run where.
    placement: list[str]
    # The folder of rustmx, for a stack that runs on it.
    components: Path | None = None

    def named(self, name: str) -> "Stack":
        return replace(self, name=name)

    def with_flags(self, *flags: str) -> "Stack":
        return replace(self, launcher=[*self.launcher, *flags])

    def within(self, *wrapper: str) -> "Stack":
        return replace(self, launcher=[*wrapper, *self.launcher])

    def on_model(self, *options: str) -> "Stack":
        return self.within(built_model(), *options)

    def unbound(self, ranks: int, *, yielding: bool) -> "Stack":
        return replace(self, placement=unbound(ranks, yielding=yielding))

    def compile(self, scratch: Path, source: str, *flags: str) -> str:
        program = str(scratch / re.sub(r"\W", "-", f"{Path(source).stem} {self.name}"))
        output_of([*self.compiler, *flags, "-Wall", "-Wextra", "-Werror", str(HERE / source), "-o", program])
        return program

    def job(self, *program: str) -> "Job":
        search = [f"--component={self.components}"] if self.components else []
        return Job([*isolation(), *search, *self.launcher, *self.placement, *program])

    def build(self, scratch: Path, source: str = "workloads.c") -> "Job":
        return self.job(self.compile(scratch, source, "-O3", "-march=native"))


@dataclass(frozen=True)
class Job:
    """The command that runs one program on one stack."""

    command: list[str]

    def run(self, arguments: Sequence[str]) -> list[Sample]:
        rows = (line.split() for line in output_of([*self.command, *arguments]).splitlines())
        return [Sample(row[0], *map(float, row[1:])) for row in rows if len(row) == len(Sample._fields)]


@dataclass(frozen=True)
class Programs:
    """Several programs on one stack, each of which runs the workloads that it has."""

    jobs: list[Job]

    def run(self, arguments: Sequence[str]) -> list[Sample]:
        return [sample for job in self.jobs for sample in job.run(arguments)]


def execute(command: list[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command, cwd=folder, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise JobError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        said = (done.stderr or done.stdout)[-2000:]
        raise JobError(f"{said}\nfailed with status {done.returncode}: {shlex.join(command)}")
    return done


def output_of(command: list[str]) -> str:
    return execute(command).stdout


@cache
def built_model() -> str:
    """Its first run builds it, which must not happen under a job's time limit and without a network."""
    model = str(ROOT / "tests/hca-model/run")
    output_of([model, "true"])
    return model


@cache
def isolation() -> list[str]:
    prefix = [ISOLATED, f"--limit={JOB_SECONDS}"]
    try:
        output_of([*prefix, "true"])
    except JobError:
        print("No private network namespace is to be had here, so jobs run as any mpirun does.", file=sys.stderr)
        prefix.append("--host-network")
    return prefix


@cache
def cores() -> list[int]:
    """One processor of each core that we may use. Two hardware threads count as one, as they do for mpirun."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(by_core.values())


def has_two_cores() -> bool:
    return len(cores()) > 1


def unbound(ranks: int, *, yielding: bool) -> list[str]:
    waiting = ["--mca", "mpi_yield_when_idle", str(int(yielding))]
    return ["--oversubscribe", "--bind-to", "none", *waiting, "-np", str(ranks)]


def open_mpi(name: str, flags: Sequence[str], folder: Path | None = None) -> Stack:
    """The Open MPI in `folder`, or else the one that MPICC and MPIRUN name."""
    mpicc, mpirun = (
        str(folder / "bin" / tool) if folder else ENV.get(tool.upper()) or tool for tool in ("mpicc", "mpirun")
    )
    placement = ["--bind-to", "core", "-np", "2"] if has_two_cores() else unbound(2, yielding=True)
    return Stack(name, [mpicc], [mpirun, *flags], placement)


def intel_mpi(folder: Path, *, tcp: bool = False) -> Stack:
    over_tcp = ["I_MPI_FABRICS=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", f"FI_PROVIDER_PATH={folder}/lib"]
    settings = [f"I_MPI_ROOT={folder}", f"LD_LIBRARY_PATH={folder}/lib", *(over_tcp if tcp else ["I_MPI_FABRICS=shm"])]
    return Stack(
        "intel",
        ["cc", f"-I{folder}/include", f"-L{folder}/lib", "-Wl,--no-as-needed", "-lmpi"],
        ["env", *settings, f"{folder}/bin/mpiexec.hydra"],
        ["-hosts", "localhost", "-n", "2"],
    )


def rustmx(flags: Sequence[str] = ()) -> Stack:
    return replace(open_mpi("rustmx", [*RUSTMX, *flags]), components=COMPONENT.parent)


def confined(stack: Stack, transport: str) -> Stack:
    """rustmx with these transports alone. Without `self`, they carry even a rank's messages to itself."""
    return stack.with_flags("--mca", "mtl_rustmx_transports", transport)
