"""Aligned text for a terminal."""

from collections.abc import Iterable, Sequence

from llmproxy.telemetry.printable import printable


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds >= 1:
        return f"{seconds:.2f} s"
    decimals = 0 if seconds >= 0.01 else 2
    return f"{seconds * 1000:.{decimals}f} ms"
