"""Instructions of the short paths on both Open MPIs, beside UCX, and the card's work for a short RC message."""

from dataclasses import replace

import callgrind
import short_paths
import stacks
import table
from field import OURS, Field
from short_paths import EXCHANGE
from stacks import Stack

# How many times fewer instructions than the best UCX, on a card.
TARGET = 1.5
UCX_NAMES = {"shm": "sm", "rc_mlx5": "rc_x", "dc_mlx5": "dc_x", "ud_mlx5": "ud_x"}
SENDS_PER_COMPLETION = 32


def on_open_mpi_5(field: Field) -> Stack:
    """conda-forge's Open MPI 5 has no headers for a component, so this is Debian 13's."""
    stacks.output_of(["make", "-C", str(stacks.ROOT), "component-ompi5"])
    inside = str(stacks.ROOT / "scripts/with-ompi5")
    launcher = [inside, "mpirun", *stacks.RUSTMX, *field.options.rustmx_flags]
    return Stack("rustmx/5", [inside, "mpicc"], launcher, [], stacks.TARGET / "ompi5/component")


def ucx_stacks(field: Field) -> list[Stack]:
    # Other components would use the card too.
    flags = [*stacks.ANY_UCX, "--mca", "btl", "self", "--mca", "osc", "^ucx"]
    newer = stacks.open_mpi("ucx/5", flags, field.ompi5)
    finding_the_card = [*newer.compiler, "-rdynamic", str(stacks.HERE / "old_stat.c")]
    return [stacks.open_mpi("ucx", flags), replace(newer, compiler=finding_the_card)]


def count_ucx(stack: Stack, transport: str) -> float:
    # Without the second, this loop drives DC into its path for pending sends, which would flatter us.
    stack = stack.with_flags("-x", f"UCX_TLS={UCX_NAMES[transport]}", "-x", "UCX_DC_MLX5_TX_POLL_ALWAYS=y")
    return callgrind.count(stack, transport, [EXCHANGE])[EXCHANGE].instructions


def run(field: Field) -> list[str]:
    ours = {stack.name: short_paths.count(stack) for stack in (on_open_mpi_5(field), *field.ours)}
    for name, counts in ours.items():
        rows = [short_paths.cells(*item) for item in counts.items()]
        title = f"Instructions a message for {name}, by the object that holds them."
        table.show(title, ["Transport", "Path", *callgrind.OWNERS, "Total"], rows)
    peers = ucx_stacks(field)
    rows, misses = [], []
    for transport in short_paths.PATHS:
        theirs = [count_ucx(peer, transport) for peer in peers]
        totals = {name: counts[transport, EXCHANGE].instructions for name, counts in ours.items()}
        ratio, aim = min(theirs) / totals[OURS], [table.NOTHING] * 2
        if transport in stacks.MLX5:
            aim = [f"{TARGET:.2f}", table.verdict(ratio >= TARGET)]
            misses += [f"{transport} {ratio:.3f}<{TARGET}"] * (ratio < TARGET)
        rows.append([f"`{transport}`", *map(table.number, [*theirs, *totals.values()]), f"{ratio:.2f}", *aim])
    header = ["Transport", *(peer.name for peer in peers), *ours, "Times fewer", "Target", "Verdict"]
    table.show("Instructions for an 8-byte `MPI_Irecv`, `MPI_Send` and `MPI_Wait` to self.", header, rows)
    return misses


def run_device(field: Field) -> list[str]:
    stack = stacks.confined(field.rustmx, "rc_mlx5")
    job = stack.unbound(1, yielding=False).on_model("--step", "progress").build(field.scratch, "device.c")
    counters = {sample.workload: sample.cost for sample in job.run(["--no-hop"])}
    each = {name: value / counters["messages"] for name, value in counters.items()}
    host = callgrind.count(stack, "rc_mlx5", [EXCHANGE])[EXCHANGE]
    figures = {
        "work requests": (each["rc_requests"], 1),
        "doorbells": (each["doorbells"], 1),
        "sends that wait for the card": (each["waits"], 0),
        # Every work request is also received, which is one completion.
        "send completions": (each["completions"] - each["rc_requests"], 1 / SENDS_PER_COMPLETION),
        "allocations": (host.allocations, 0),
        "system calls": (host.system_calls, 0),
    }
    rows = [[name, f"{seen:.4f}", f"{most:.4f}", table.verdict(seen <= most)] for name, (seen, most) in figures.items()]
    title = "The work for an 8-byte message to self on `rc_mlx5`, by the software card's counters and by callgrind."
    table.show(title, ["Count", "A message", "At most", "Verdict"], rows)
    return [name for name, (seen, most) in figures.items() if seen > most]
