"""Plain-text tables for reports."""

from collections.abc import Sequence


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Line up the columns, and leave out those that are empty."""
    columns = [column for column in zip(titles, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    head, *lines = ("  ".join(row) for row in zip(*padded, strict=True))
    return "\n".join(line.rstrip() for line in (head, "-" * len(head), *lines))


def cell(value: float | str | None, form: str) -> str:
    """Format a value, or leave the cell empty."""
    return "" if value is None else format(value, form)
