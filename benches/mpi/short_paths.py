"""The paths of paths.c whose instructions are on record, and the transports on which each is counted."""

import callgrind
import stacks

EXCHANGE = "exchange:4096"
DEEP = ("deep_posted", "deep_posted_any", "deep_unexpected", "deep_unexpected_any")
IDLE = "idle:4096"
PATHS = {
    "shm": [EXCHANGE, "window:64", "unexpected:64", *(f"{name}:4096" for name in DEEP), IDLE],
    **{transport: [EXCHANGE] for transport in stacks.MLX5},
}

Counts = dict[tuple[str, str], callgrind.Count]


def count(rustmx: stacks.Stack) -> Counts:
    return {
        (transport, path): cost
        for transport, paths in PATHS.items()
        for path, cost in callgrind.count(stacks.confined(rustmx, transport), transport, paths).items()
    }


def cells(key: tuple[str, str], cost: callgrind.Count) -> list[str]:
    """The transport, the path, each owner's instructions and their sum."""
    return [*(f"`{name}`" for name in key), *(f"{part:,.0f}" for part in (*cost.by_owner.values(), cost.instructions))]
