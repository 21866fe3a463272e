"""Latency and bandwidth against message size."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

SIZES = [1 << power for power in range(3, 23)]


class Point(NamedTuple):
    """What one stack does at one size."""

    microseconds: float
    gigabytes_per_second: float


def arguments(sizes: Iterable[int]) -> list[str]:
    return ["--sweep", *map(str, sizes)]


def workloads(size: int) -> tuple[str, str]:
    return f"latency_{size}", f"stream_{size}"


def point(size: int, nanoseconds: Mapping[str, float]) -> Point:
    latency, stream = workloads(size)
    return Point(nanoseconds[latency] / 1000, size / nanoseconds[stream])


def label(size: int) -> str:
    shift, unit = next((shift, unit) for shift, unit in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> shift)
    return f"{size >> shift} {unit}"
