"""Latency and bandwidth against message size."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

POWERS = [1 << power for power in range(3, 23)]
# The last sizes of rustmx's protocols on shm: a payload within its slot (36 bytes, but sizes are whole words),
# one that is never streamed, one piece, the shortest pieces, and an eager message.
EDGES = [32, 312, 8 << 10, 32 << 10, 64 << 10]
SIZES = sorted({*POWERS, *(size * 3 // 2 for size in POWERS[1:-1]), *(edge + 8 for edge in EDGES)})


class Point(NamedTuple):
    """What one stack does at one size."""

    microseconds: float
    gigabytes_per_second: float


def arguments(sizes: Iterable[int]) -> list[str]:
    return ["--sweep", *map(str, sizes)]


def workloads(size: int) -> tuple[str, str]:
    return f"latency_{size}", f"stream_{size}"


def asking_for(names: list[str]) -> list[str]:
    return arguments(size for size in SIZES if any(workload in names for workload in workloads(size)))


def point(size: int, nanoseconds: Mapping[str, float]) -> Point:
    latency, stream = workloads(size)
    return Point(nanoseconds[latency] / 1000, size / nanoseconds[stream])


def label(size: int) -> str:
    if size % 1024:
        return f"{size:,} B"
    return f"{size >> 10:,} KiB" if size % (1 << 20) else f"{size >> 20} MiB"
