"""The MPI stacks that can be raced, and how to build and run workloads.c on each."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ENV = {"OMPI_CC": "cc"} | os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# The slowest peer needs about 20 seconds for all the workloads.
JOB_SECONDS = 120

OB1 = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
# Without a card, Open MPI takes UCX only when told that any transport and device will do.
UCX = [
    *("--mca", "pml", "ucx", "-x", "UCX_TLS=sm,self"),
    *("--mca", "opal_common_ucx_tls", "any", "--mca", "opal_common_ucx_devices", "any"),
]


class Sample(NamedTuple):
    """One line from workloads.c, in nanoseconds."""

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

    def build(self, scratch: Path) -> "Job":
        program = scratch / self.name.replace("/", "-")
        flags = ["-O3", "-march=native", "-Wall", "-Wextra", "-Werror"]
        output_of([*self.compiler, *flags, str(HERE / "workloads.c"), "-o", str(program)])
        return Job([*isolation(), "timeout", "--foreground", str(JOB_SECONDS), *self.launcher, str(program)])


@dataclass(frozen=True)
class Job:
    """The command that runs workloads.c on one stack."""

    command: list[str]

    def run(self, arguments: Sequence[str]) -> list[Sample]:
        rows = (line.split() for line in output_of([*self.command, *arguments]).splitlines())
        return [Sample(row[0], *map(float, row[1:])) for row in rows if len(row) == len(Sample._fields)]


def output_of(command: list[str]) -> str:
    try:
        done = subprocess.run(command, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError as error:
        raise JobError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise JobError(f"{done.stderr[-2000:]}\nfailed with status {done.returncode}: {shlex.join(command)}")
    return done.stdout


@cache
def isolation() -> list[str]:
    """A prefix that leaves a job only loopback, because Open MPI and UCX listen on every interface."""
    prefix = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        output_of([*prefix, "true"])
    except JobError:
        print("No private network namespace is to be had here, so jobs run as any mpirun does.", file=sys.stderr)
        return []
    return prefix


@cache
def has_two_cores() -> bool:
    """Two hardware threads of one core count as one, as they do for mpirun."""
    siblings = (
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)
    )
    return len({path.read_text() if path.exists() else path for path in siblings}) > 1


def open_mpi(name: str, flags: Sequence[str], folder: Path | None = None) -> Stack:
    """The Open MPI in `folder`, or else the one that MPICC and MPIRUN name."""
    mpicc, mpirun = (
        str(folder / "bin" / tool) if folder else ENV.get(tool.upper()) or tool for tool in ("mpicc", "mpirun")
    )
    sharing = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    return Stack(name, [mpicc], [mpirun, "-np", "2", *(["--bind-to", "core"] if has_two_cores() else sharing), *flags])


def intel_mpi(folder: Path) -> Stack:
    settings = [f"I_MPI_ROOT={folder}", "I_MPI_FABRICS=shm", f"LD_LIBRARY_PATH={folder}/lib"]
    return Stack(
        "intel",
        ["cc", f"-I{folder}/include", f"-L{folder}/lib", "-Wl,--no-as-needed", "-lmpi"],
        ["env", *settings, f"{folder}/bin/mpiexec.hydra", "-hosts", "localhost", "-n", "2"],
    )


def rustmx(flags: Sequence[str] = ()) -> Stack:
    target = HERE.parents[1] / (ENV.get("CARGO_TARGET_DIR") or "target")
    folder = Path(ENV.get("RUSTMX_COMPONENT_DIR") or target / "component").resolve()
    if not (folder / "mca_mtl_rustmx.so").is_file():
        raise JobError(f"{folder} holds no mca_mtl_rustmx.so; run `make component`, or set RUSTMX_COMPONENT_DIR")
    path = ["--mca", "mca_base_component_path", f"{folder}:SYSTEM_DEFAULT"]
    return open_mpi("rustmx", [*path, "--mca", "pml", "cm", "--mca", "mtl", "rustmx", *flags])
