"""Markdown tables that also read well in a terminal."""

import re
from collections.abc import Sequence

NOTHING = "-"
MISSED = "MISSED"


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:,.1f}" if 0.05 <= value < 100 else f"{abs(value):,.0f}"


def verdict(met: bool) -> str:
    return "met" if met else MISSED


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = list(zip(header, *rows, strict=True))
    widths = [max(3, *map(len, column)) for column in columns]
    numeric = [all(re.fullmatch(r"[-+\d.,%]*", cell) for cell in column[1:]) for column in columns]
    rule = ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)]
    print(f"\n{title}\n")
    for row in (header, rule, *rows):
        cells = zip(row, widths, numeric, strict=True)
        print("|", " | ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells), "|")
    print(flush=True)


def summary(misses: Sequence[str]) -> str:
    return f"{len(misses)} short: {', '.join(misses)}" if misses else "every row meets its target"
