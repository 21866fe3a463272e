"""Counts what the paths of paths.c cost the calling thread, with callgrind."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stacks import MLX5, JobError, Stack

VALGRIND = [
    *("valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--separate-threads=yes", "--collect-systime=yes"),
    *("--compress-strings=no", "--compress-pos=no"),
    # Open MPI's memory hooks patch the C library's code.
    "--smc-check=all",
]
MODEL = "libhca_model_preload"
EVENT_LOOP = "libevent"
# The first that matches an object's name owns it. Open MPI 5 has cm inside libmpi.
OWNERS = {
    "rustmx": r"mca_mtl_rustmx",
    "cm": r"mca_pml_cm",
    "Open MPI": r"mca_|libmca_|libmpi|libopen-",
    "other": r"",
}
ALLOCATORS = {"malloc", "calloc", "realloc", "memalign", "posix_memalign", "aligned_alloc"}


class Count(NamedTuple):
    """What one message costs."""

    by_owner: dict[str, float]
    system_calls: float
    allocations: float

    @property
    def instructions(self) -> float:
        return sum(self.by_owner.values())


def is_artefact(caller: str, callee: str) -> bool:
    """Whether a call between two objects is the method's own cost, with all that it calls."""
    if caller.startswith(MODEL):
        return callee.startswith(("libc.", "ld-"))
    # Open MPI runs its event loop every 10 ms, which only under valgrind is every few messages.
    return callee.startswith(EVENT_LOOP) and not caller.startswith(EVENT_LOOP)


def read(profile: str, messages: int) -> Count:
    by_object: Counter[str] = Counter()
    system_calls = allocations = 0
    here = callee = function = ""
    calls = None
    for line in profile.splitlines():
        key, _, value = line.partition("=")
        if key == "ob":
            here = Path(value).name
        elif key == "cob":
            callee = Path(value).name
        elif key == "cfn":
            function = value.partition("@")[0]
        elif key == "calls":
            calls = int(value.split()[0])
        elif line[:1].isdigit():
            # A line has the cost of the code itself, or after a call, all that the callee cost.
            _, instructions, kernel_entries, *_ = map(int, [*line.split(), "0", "0"])
            if calls is None and not here.startswith(MODEL):
                by_object[here] += instructions
                system_calls += kernel_entries
            elif calls is not None and is_artefact(here, callee):
                by_object[callee] -= instructions
                system_calls -= kernel_entries
            elif calls is not None and not here.startswith((MODEL, EVENT_LOOP)):
                allocations += calls * (function in ALLOCATORS)
                # Reading the clock enters the kernel only under valgrind.
                system_calls -= kernel_entries * (function == "clock_gettime")
            callee, calls = "", None
    by_owner = dict.fromkeys(OWNERS, 0.0)
    for name, cost in by_object.items():
        by_owner[next(owner for owner, pattern in OWNERS.items() if re.match(pattern, name))] += cost / messages
    return Count(by_owner, system_calls / messages, allocations / messages)


def count(stack: Stack, transport: str, paths: Sequence[str], idle_peers: int = 0) -> dict[str, Count]:
    """Each path's cheapest batch, since a slow machine only adds work that timers start.

    The stack must have no transport but this one."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # Not for this processor, whose instructions valgrind may lack.
        program = stack.compile(scratch, "paths.c", "-O2")
        if transport in MLX5:
            stack = stack.on_model("--step", "progress")
        peers = [":", "-np", str(idle_peers), program] if idle_peers else []
        job = stack.unbound(1, yielding=False).job(*VALGRIND, f"--callgrind-out-file={scratch}/profile", program)
        job.run([*paths, *peers])
        batches: dict[str, list[Count]] = {path: [] for path in paths}
        for file in scratch.glob("profile.*"):
            profile = file.read_text(errors="replace")
            if label := re.search(r"^desc: Trigger: Client Request: (\S+) (\d+)$", profile, re.MULTILINE):
                batches[label[1]].append(read(profile, int(label[2])))
    if not all(batches.values()):
        raise JobError(f"callgrind wrote no profile for {stack.name} on {transport}")
    return {path: min(seen, key=lambda batch: batch.instructions) for path, seen in batches.items()}
