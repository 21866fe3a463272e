"""Whether 4 MiB arrive while their sender computes after MPI_Isend, and when."""

import stacks
import table
from field import OURS, Field
from rounds import DISTANCES, TOO_FEW, Rounds

# Milliseconds: many times what a receiver needs that finishes alone. The software card is far slower than a real one.
PATIENCE = 50
MODEL_PATIENCE = 3000


def run(field: Field) -> list[str]:
    rounds = Rounds(field.jobs(field.peers + field.ours, "computing.c"), [str(PATIENCE)], field.rounds)
    times = {distance: costs for distance in DISTANCES if (costs := rounds.medians("finish", distance))}
    rows, misses = [], [] if times else [TOO_FEW]

    def add(name: str, transport: str, cells: list[str], helped: float, judged: bool) -> None:
        aim = ["yes", table.verdict(not helped)] if judged else [table.NOTHING] * 2
        rows.append([name, f"`{transport}`", *cells, "no" if helped else "yes", *aim])
        misses.extend([f"{transport} needed its sender"] * (judged and helped > 0))

    for name in rounds.stacks:
        cells = [table.number(costs[name] / 1000) for costs in times.values()]
        add(name, "shm", cells, sum(rounds.samples("helped", name)), name == OURS)
    for transport in ("rc_mlx5", "dc_mlx5"):
        stack = stacks.confined(field.rustmx, transport).unbound(2, yielding=True).on_model()
        _, helped = stack.build(field.scratch, "computing.c").run(["--no-hop", str(MODEL_PATIENCE)])
        add(OURS, transport, [table.NOTHING] * len(times), helped.cost, True)
    title = (
        "Median microseconds until 4 MiB have arrived from a sender that computes after `MPI_Isend`, "
        f"for up to {PATIENCE} ms. The software card's times mean nothing, so they are left out."
    )
    header = ["Stack", "Transport", *map(str.capitalize, times), "Always alone", "Target", "Verdict"]
    table.show(title, header, rows)
    return misses
