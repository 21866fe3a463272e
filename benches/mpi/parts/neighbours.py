"""Whether a message costs more when 6 or 26 neighbours take turns than it does between two ranks."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import callgrind
import stacks
import table
from field import Field

NEIGHBOURS = (1, 6, 26)
SIZES = (8, 1024, 16384)
FLAT = 1.1
# A private cache of 512 KiB stands as the last level, so a miss is a line that comes from outside the core.
CACHES = ["--cache-sim=yes", "--D1=32768,8,64", "--I1=32768,8,64", "--LL=524288,8,64", "--collect-atstart=no"]


class Cost(NamedTuple):
    """Of one message sent and one received."""

    instructions: float
    misses: float


def read(profile: str, messages: int) -> Cost:
    (names,), (values,) = (re.findall(f"^{key}: (.*)$", profile, re.MULTILINE) for key in ("events", "totals"))
    totals = dict(zip(names.split(), map(int, values.split()), strict=False))
    misses = totals.get("DLmr", 0) + totals.get("DLmw", 0)
    return Cost(totals["Ir"] / messages, misses / messages)


def count(stack: stacks.Stack, neighbours: int) -> dict[int, Cost]:
    with TemporaryDirectory() as name:
        scratch, sizes = Path(name), [str(size) for size in SIZES]
        program = stack.compile(scratch, "neighbours.c", "-O2", "-Wno-unused-function")
        counted = [*callgrind.VALGRIND, *CACHES, f"--callgrind-out-file={scratch}/profile", program]
        stack.unbound(1, yielding=False).job(*counted).run([*sizes, ":", "-np", str(neighbours), program, *sizes])
        profiles = (file.read_text(errors="replace") for file in scratch.glob("profile.*"))
        labelled = ((re.search(r"Client Request: (\d+) (\d+)$", text, re.MULTILINE), text) for text in profiles)
        return {int(label[1]): read(text, int(label[2])) for label, text in labelled if label}


def run(field: Field) -> list[str]:
    costs = [count(field.rustmx, neighbours) for neighbours in NEIGHBOURS]
    rows, misses = [], []
    for size in SIZES:
        instructions, lines = zip(*(cost[size] for cost in costs), strict=True)
        growth = max(instructions[1:]) / instructions[0]
        figures = [*map(table.number, instructions), *(f"{count:.1f}" for count in lines)]
        rows.append([f"{size:,}", *figures, f"{growth:.2f}", table.verdict(growth <= FLAT)])
        misses += [f"{size} bytes {growth:.2f}"] * (growth > FLAT)
    header = ["Bytes", *(f"{what}, {count}" for what in ("Instructions", "Misses") for count in NEIGHBOURS)]
    title = (
        "One send and one receive, by the number of neighbours. The misses are callgrind's, which knows no other core."
    )
    table.show(title, [*header, "Growth", "Verdict"], rows)
    return misses
