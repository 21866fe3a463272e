"""Latency and bandwidth against message size."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

PROGRAM = "sweep.c"
LONGEST = 64 << 20
STEP = 1.25
SIZES = sorted({min(round(STEP**power), LONGEST) for power in range(math.ceil(math.log(LONGEST, STEP)) + 1)})


class Point(NamedTuple):
    """What one stack does at one size."""

    microseconds: float
    gigabytes_per_second: float


def arguments(sizes: Iterable[int]) -> list[str]:
    return list(map(str, sizes))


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
