"""Debian's LAMMPS, HPCC and NetPIPE, and our own Fortran and MPI-IO programs."""

import os
import re
from functools import partial
from pathlib import Path

from job import CACHE, HERE, MPICC, Test, step

MPIFORT = os.environ.get("MPIFORT", "mpifort")
MELT = "/usr/share/lammps/examples/melt/in.melt"
# The total energy at step 250, as LAMMPS prints it on ob1 and UCX.
MELT_ENERGY = "-2.2812174"
# Large enough for rendezvous and for several laps of every ring.
NETPIPE_BYTES = 4 << 20


def melted(output: str, _: Path) -> bool:
    # The columns are step, temperature, pair, molecular and total energy, and pressure.
    return any(row[:1] == ["250"] and row[4:5] == [MELT_ENERGY] for row in map(str.split, output.splitlines()))


def prepare_hpcc(folder: Path) -> list[str]:
    # HPL's input: a matrix of order 300 in blocks of 80, on a grid of 1 by 2. It skips two lines at the top,
    # and one before the last four, which ask for no extra sizes for PTRANS.
    problem = ["-", "-", "HPL.out", 8, 1, 300, 1, 80, 0, 1, 1, 2, 16.0]
    algorithm = [1, 2, 1, 4, 1, 2, 1, 1, 1, 1, 1, 1, 2, 64, 0, 0, 1, 8]
    lines = [*problem, *algorithm, "-", 0, 0, 0, 0]
    (folder / "hpccinf.txt").write_text("".join(f"{line}\n" for line in lines))
    return ["hpcc"]


def hpcc_succeeded(_: str, folder: Path) -> bool:
    report = folder / "hpccoutf.txt"
    lines = report.read_text().splitlines() if report.exists() else []
    wanted = {"Success=1", "HPL_N=300", "PTRANS_residual=0", "MPIRandomAccess_Errors=0"}
    return wanted <= set(lines) and not any("FAILED" in line for line in lines)


def netpipe(name: str, *options: str) -> Test:
    def intact(output: str, _: Path) -> bool:
        sizes = re.findall(r"(\d+) bytes +\d+ times --> +Integrity check passed", output)
        return "failed" not in output and max(map(int, sizes), default=0) > NETPIPE_BYTES // 2

    command = ["NPopenmpi", "-i", "-n", "5", "-u", str(NETPIPE_BYTES), *options]
    return Test(f"netpipe/{name}", 2, lambda _: command, intact, short=True)


def compiled(compiler: str, file: str, _: Path) -> list[Path]:
    source = HERE / "programs" / file
    program = CACHE / source.stem
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        step(compiler, "-O1", "-Wall", "-Wextra", "-Werror", source, "-o", program)
    return [program]


def own(name: str, compiler: str, file: str) -> Test:
    return Test(name, 4, partial(compiled, compiler, file), lambda output, _: "No Errors" in output, short=True)


SUITES = {
    "lammps": lambda: [Test("lammps/melt", 4, lambda _: ["lmp", "-in", MELT, "-log", "none"], melted, short=True)],
    "hpcc": lambda: [Test("hpcc/n300", 2, prepare_hpcc, hpcc_succeeded, short=True)],
    "netpipe": lambda: [netpipe("plain"), netpipe("preposted", "-a"), netpipe("synchronous", "-S")],
    "fortran": lambda: [own("fortran/exchange", MPIFORT, "exchange.f90")],
    "io": lambda: [own("io/matrix", MPICC, "matrix.c")],
}
