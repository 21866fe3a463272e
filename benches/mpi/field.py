"""The options that say who takes part in a benchmark, and the stacks that they name."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import stacks
from rounds import FEWEST_SAMPLES
from stacks import OB1, OB1_TCP, UCX, UCX_TCP, Job, JobError, Stack

PEERS = ("ob1", "ucx", "ob1/5", "ucx/5", "intel")
OURS = "rustmx"
VARIANT = "variant"
INSTALLED = stacks.TARGET / "peers"


def round_count(text: str) -> int:
    if not text.strip().isdigit() or int(text) < FEWEST_SAMPLES:
        raise argparse.ArgumentTypeError(f"give a whole number, at least {FEWEST_SAMPLES}")
    return int(text)


def installation(text: str) -> Path:
    if not Path(text, "include/mpi.h").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no include/mpi.h")
    return Path(text).resolve()


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=round_count, default=7, help="runs of each stack (default: %(default)s)")
    parser.add_argument("--ompi5", metavar="DIR", type=installation, help="an Open MPI 5 with UCX")
    parser.add_argument("--intel", metavar="DIR", type=installation, help="an Intel MPI")
    parser.add_argument("--rustmx-flags", metavar="FLAGS", type=shlex.split, default=[], help="more mpirun options")
    variant = "also run rustmx with these mpirun options in place of --rustmx-flags, as a column that is no peer"
    parser.add_argument("--variant", metavar="FLAGS", type=shlex.split, help=variant)


def installed(name: str, *commands: list[str]) -> Path:
    """Runs the commands, in which DIR stands for the folder, unless they once succeeded."""
    folder = INSTALLED / name
    if not (folder / "complete").exists():
        print(f"Installing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        for command in commands:
            try:
                stacks.output_of([word.replace("DIR", str(folder)) for word in command])
            except JobError as error:
                raise JobError(f"{error}\nTo use an installation of your own, give --{name} DIR.") from error
        (folder / "complete").touch()
    return folder


@dataclass
class Field:
    """With `installs`, a peer that the options do not name is installed when it is first needed."""

    options: argparse.Namespace
    scratch: Path
    installs: bool = False

    @cached_property
    def ompi5(self) -> Path | None:
        create = ["micromamba", "create", "-qy", "-p", "DIR", "-c", "conda-forge", "openmpi=5", "ucx"]
        return self.options.ompi5 or (installed("ompi5", create) if self.installs else None)

    @cached_property
    def intel(self) -> Path | None:
        commands = [sys.executable, "-m", "venv", "DIR"], ["DIR/bin/pip", "install", "--quiet", "impi-devel"]
        return self.options.intel or (installed("intel", *commands) if self.installs else None)

    @cached_property
    def peers(self) -> list[Stack]:
        peers = [stacks.open_mpi("ob1", OB1), ucx := stacks.open_mpi("ucx", UCX)]
        try:
            ucx.build(self.scratch).run([stacks.NO_WORKLOAD])
        except JobError:
            print("ucx is left out: this Open MPI cannot start it.")
            peers.remove(ucx)
        if self.ompi5:
            peers += [stacks.open_mpi("ob1/5", OB1, self.ompi5), stacks.open_mpi("ucx/5", UCX, self.ompi5)]
        if self.intel:
            peers.append(stacks.intel_mpi(self.intel))
        return peers

    @cached_property
    def over_tcp(self) -> list[Stack]:
        """The peers and rustmx, each confined to TCP on loopback."""
        # Open MPI 4.1 has windows over TCP only in a component that Debian turns off.
        entrants = [stacks.open_mpi("ob1", [*OB1_TCP, "--mca", "osc", "pt2pt"]), stacks.open_mpi("ucx", UCX_TCP)]
        if self.ompi5:
            entrants += [stacks.open_mpi("ob1/5", OB1_TCP, self.ompi5), stacks.open_mpi("ucx/5", UCX_TCP, self.ompi5)]
        if self.intel:
            entrants.append(stacks.intel_mpi(self.intel, tcp=True))
        return [*entrants, stacks.confined(self.rustmx, "self,tcp")]

    @property
    def rustmx(self) -> Stack:
        return stacks.rustmx(self.options.rustmx_flags)

    @property
    def ours(self) -> list[Stack]:
        flags = self.options.variant
        return [self.rustmx] if flags is None else [stacks.rustmx(flags).named(VARIANT), self.rustmx]

    @property
    def rounds(self) -> int:
        return int(self.options.rounds)

    def jobs(self, entrants: Iterable[Stack], source: str = "workloads.c") -> dict[str, Job]:
        return {stack.name: stack.build(self.scratch, source) for stack in entrants}
