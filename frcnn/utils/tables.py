"""Plain-text tables that look the same in a terminal and in a log file."""

from collections.abc import Sequence

from rich.cells import cell_len


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as aligned text, with the first column aligned left and the others right."""
    cells = [[format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]
    lines = []
    for first, *rest in cells:
        padded = [" " * (width - cell_len(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))
    return "\n".join(lines)


def format_cell(value: object) -> str:
    """Return a float with three decimals, None as a dash, and any other value as one line of text."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else " ".join(str(value).split())
