"""The CSV file of the labels that are probably wrong."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

SUSPECTS = "suspect_labels"
KEYS = ("suspicion", "split", "file", "kind", "class", "suggested")
HEADER = ",".join(["rank", *KEYS, "x1", "y1", "x2", "y2"])


def suspects_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the text of `suspect_labels.csv`, given the `suspect_labels` of `explain --json`."""
    lines = [HEADER, *(csv_line(rank, row) for rank, row in enumerate(rows, start=1))]
    return "".join(f"{line}\r\n" for line in lines)


def csv_line(rank: int, row: Mapping[str, Any]) -> str:
    """Return the file's line for one suspect, without its line ending."""
    text = io.StringIO()
    csv.writer(text).writerow(
        [rank, *(_cell(row[key]) for key in KEYS), *(round(side, 1) for side in row["box"])]
    )
    return text.getvalue().removesuffix("\r\n")


def _cell(value: Any) -> Any:
    """Return a cell's value, and escape text that a spreadsheet would run as a formula."""
    if isinstance(value, list):
        value = " ".join(f"{side:.1f}" for side in value)
    return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value
