"""Whether a message costs more among more messages or communicators, and a progress call among more idle peers."""

from statistics import median

import callgrind
import short_paths
import stacks
import table
from field import Field
from rounds import Rounds

PAIRS = [*((name, 4096, 40960) for name in short_paths.DEEP), ("communicators", 100, 1000)]
# More than shm has rings (28), and few enough to start on two cores.
IDLE_PEERS = (1, 8, 32)
# Enough calls for shm to review its rings twice. On the software card, each is a round trip to another process.
IDLE_CALLS = {"shm": 65536} | dict.fromkeys(stacks.MLX5, 4096)
# Instructions decide, since they leave out cache effects.
FLAT = 1.05


def judged(few: float, many: float) -> list[str]:
    return [f"{many / few:.2f}", f"{FLAT:.2f}", table.verdict(many / few <= FLAT)]


def run_queues(field: Field) -> list[str]:
    stack = stacks.confined(field.rustmx, "shm")
    paths = [f"{name}:{size}" for name, *sizes in PAIRS for size in sizes]
    counts = callgrind.count(stack, "shm", paths)
    rounds = Rounds(field.jobs([stack.unbound(1, yielding=False)], "paths.c"), paths, field.rounds)
    rows, misses = [], []
    for name, *sizes in PAIRS:
        times = [median(rounds.samples(f"{name}:{size}", stack.name)) for size in sizes]
        few, many = (counts[f"{name}:{size}"].instructions for size in sizes)
        figures = map(table.number, [*times, few, many])
        rows.append([f"`{name}`", " to ".join(f"{size:,}" for size in sizes), *figures, *judged(few, many)])
        misses += [f"{name} {many / few:.2f}"] * (many / few > FLAT)
    header = ["Path", "From few to many", "ns, few", "ns, many", "Instructions, few", "Instructions, many"]
    table.show("One 8-byte message to self on shm.", [*header, "Growth", "At most", "Verdict"], rows)
    return misses


def run_idle_peers(field: Field) -> list[str]:
    rows, misses = [], []
    for transport, calls in IDLE_CALLS.items():
        stack, path = stacks.confined(field.rustmx, transport), f"idle:{calls}"
        costs = [callgrind.count(stack, transport, [path], peers)[path].instructions for peers in IDLE_PEERS]
        rows.append([f"`{transport}`", *map(table.number, costs), *judged(costs[0], max(costs[1:]))])
        misses += [f"idle peers on {transport}"] * (max(costs[1:]) / costs[0] > FLAT)
    title = (
        "Instructions of an `MPI_Test` that finds nothing, by the number of idle peers. Each sent 64 messages before."
    )
    table.show(title, ["Transport", *map(str, IDLE_PEERS), "Growth", "At most", "Verdict"], rows)
    return misses


def run(field: Field) -> list[str]:
    return run_queues(field) + run_idle_peers(field)
