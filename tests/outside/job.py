"""One test as an `mpirun` job, in namespaces of its own with only loopback up."""

import fcntl
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or HERE.parent.parent / "target").resolve()
CACHE = TARGET / "outside"
COMPONENT_DIR = Path(os.environ.get("RUSTMX_COMPONENT_DIR") or TARGET / "component").resolve()
MODEL = HERE.parent / "hca-model" / "run"
ISOLATED = HERE.parent.parent / "scripts" / "isolated"
MPICC = os.environ.get("MPICC", "mpicc")

UNBUILT = "did not build"

MLX5 = ("rc_mlx5", "dc_mlx5", "ud_mlx5")
TRANSPORTS = ("shm", "tcp", *MLX5)
# The ways in: our table of PML functions swapped in for cm's, the MTL under cm's own requests, and our table by name.
WAYS = {
    "rustmx": {"pml": "cm", "mtl": "rustmx"},
    "mtl": {"pml": "cm", "mtl": "rustmx", "mtl_rustmx_shortcut": "0"},
    "pml": {"pml": "rustmx"},
}
PEERS = {
    # ob1 reaches spawned ranks over TCP.
    "ob1": {"pml": "ob1", "btl": "self,vader,tcp", "btl_tcp_if_include": "lo"},
    # Open MPI declines UCX on a machine with no card, unless told that anything will do.
    "ucx": {"pml": "ucx", "opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any", "osc": "sm,ucx"},
}


class BuildError(Exception):
    """A step that prepares a test failed. The text is its command and output."""


def step(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a step of a download or a build, and returns its standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"$ {' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Test:
    name: str
    ranks: int
    # Builds the program if need be, puts its input in the job's folder, and returns its command.
    prepare: Callable[[Path], Sequence[str | Path]]
    # Whether the job's output and folder show success. The exit status must be 0 as well.
    check: Callable[[str, Path], bool]
    # Whether it also runs on the card model, which is far slower than a card.
    short: bool


@dataclass(frozen=True)
class Outcome:
    fault: str | None
    log: str
    seconds: float = 0
    # Work requests that the model served on the kind of queue pair under test.
    requests: int = 0


def parameters(layer: str, way: str, folder: Path) -> dict[str, str]:
    common = {
        "mpi_yield_when_idle": "1",
        # Probing for other networks takes longer than most tests do.
        "btl": "self,vader",
        "osc": "^ucx",
        # Open MPI 4.1.4's AVX sums of small integers saturate where they should wrap, on every layer.
        "op": "^avx",
        # A killed job leaves these files behind.
        "btl_vader_backing_directory": str(folder),
    }
    return common | PEERS.get(layer, WAYS[way] | {"mtl_rustmx_transports": layer})


def launcher(layer: str, way: str, ranks: int, folder: Path, limit: float) -> list[str]:
    # Ending the PID namespace ends every rank, however the job hangs.
    words = [str(ISOLATED), f"--limit={limit:g}", "--pid", "--kill-child", "--mount-proc"]
    words += [f"--component={COMPONENT_DIR}"] if layer in TRANSPORTS else []
    words += [str(MODEL), "--counters", str(folder / "counters")] if layer in MLX5 else []
    words += [os.environ.get("MPIRUN", "mpirun"), "--oversubscribe", "--bind-to", "none"]
    words += ["-x", "UCX_TLS=sm,self"] if layer == "ucx" else []
    for name, value in parameters(layer, way, folder).items():
        words += ["--mca", name, value]
    return [*words, "-np", str(ranks)]


def requests(layer: str, counters: Path) -> int:
    if not counters.exists():
        return 0
    totals = dict(line.split() for line in counters.read_text().splitlines())
    return int(totals[layer.replace("mlx5", "requests")])


def run(test: Test, layer: str, way: str, limit: float) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="outside-") as name:
        folder = Path(name)
        try:
            # Runs that share the cache build one at a time.
            with (CACHE / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                command = [*launcher(layer, way, test.ranks, folder, limit), *map(str, test.prepare(folder))]
        except BuildError as error:
            return Outcome(UNBUILT, str(error))
        environment = os.environ | {"TMPDIR": name, "CARGO_TARGET_DIR": str(TARGET)}
        start = time.monotonic()
        with (folder / "output").open("w") as log:
            status = subprocess.call(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        seconds = time.monotonic() - start
        fault = None
        if status:
            fault = f"still running after {limit:g} s" if seconds >= limit else f"exit status {status}"
        output = (folder / "output").read_text(errors="replace")
        if not fault and not test.check(output, folder):
            fault = "wrong result"
        return Outcome(fault, f"$ {shlex.join(command)}\n{output}", seconds, requests(layer, folder / "counters"))
