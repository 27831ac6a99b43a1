"""Reading label files and the values in them, with limits on size."""

import csv
import io
import json
import math
import re
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from lxml import etree

from frcnn.data.problems import BadFile

MAX_JSON_BYTES = 4 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_XML_BYTES = 32 << 20
JSON_MEMORY_FACTOR = 3  # parsing a JSON file needs at least this many times its size in memory
SPLIT_THE_FILE = "Split it into smaller files, or use a machine with more memory."


def read_bytes(path: str | Path, limit: int, memory_factor: int = 0) -> bytes:
    """Return a file's content.

    A file is refused if it has over `limit` bytes, or if `memory_factor` times its size is not free in
    memory.
    """
    try:
        size = Path(path).stat().st_size
        if size > limit:
            raise BadFile(
                f"its size of {size >> 20} MiB is over the limit of {limit >> 20} MiB", "Split or remove it."
            )
        needed = size * memory_factor
        if needed > MAX_TEXT_BYTES and needed > (free := psutil.virtual_memory().available):
            raise BadFile(
                f"needs at least {needed >> 20} MiB of memory, and {free >> 20} MiB is free", SPLIT_THE_FILE
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise BadFile(f"cannot be read ({error.strerror})", "Restore the file or its permissions.") from error


def peek(path: str) -> str:
    """Return the start of a file, which is enough to tell its format. An unreadable file gives no text."""
    try:
        with Path(path).open("rb") as file:
            return _text(file.read(1 << 16), "replace").replace("\r", "\n")
    except OSError:
        return ""


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES, memory_factor: int = 0) -> str:
    try:
        return _text(read_bytes(path, limit, memory_factor), "strict")
    except UnicodeDecodeError as error:
        raise BadFile("is not UTF-8 text", "Save it as UTF-8.") from error


def _text(data: bytes, errors: str) -> str:
    """Decode as UTF-8, or as UTF-16 if the data has that byte order mark, as PowerShell's output does."""
    return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", errors)


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """Return the number and the stripped text of each line that is not blank."""
    lines = enumerate((line.strip() for line in read_text(path).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]


def read_json(path: str | Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES, JSON_MEMORY_FACTOR), object_hook=object_hook)
    except MemoryError as error:
        raise BadFile("is too large for the free memory", SPLIT_THE_FILE) from error
    except (ValueError, RecursionError) as error:
        raise BadFile(f"malformed JSON ({error})", "Fix the file, or export it again.") from error


def read_xml(path: str, limit: int = MAX_XML_BYTES) -> etree._Element:
    data = read_bytes(path, limit)
    if "<!ENTITY" in _text(data, "replace"):
        raise BadFile("declares XML entities, which are not supported", "Remove the DOCTYPE block.")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        return etree.fromstring(data.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadFile(
            f"malformed XML ({error.msg})",
            "Fix the file, or export it again. An encoding other than UTF-8 must be declared on line 1.",
        ) from error


def children(element: etree._Element | None) -> dict[str, etree._Element]:
    """Return an element's children by their tags, in lower case and without a namespace."""
    if element is None:
        return {}
    return {child.tag.rpartition("}")[2].lower(): child for child in element.iterchildren(etree.Element)}


def text_of(element: etree._Element | None) -> str:
    return "" if element is None else (element.text or "").strip()


def read_table(path: str, header: re.Pattern[str]) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of each filled CSV row, starting at the row that matches `header`."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    first = next((index for index, line in enumerate(lines) if header.search(line)), 0)
    rows = csv.reader(
        lines[first:],
        delimiter=max(",;\t|", key="".join(lines[first : first + 1]).count),
        skipinitialspace=True,
    )
    try:
        return [
            (first + rows.line_num, [cell.strip() for cell in row]) for row in rows if "".join(row).strip()
        ]
    except csv.Error as error:
        raise BadFile(f"malformed CSV ({error})", "Fix the file, or export it again.") from error


def numbers(fields: Mapping[str, Any], *keys: str) -> list[float]:
    return [number(fields.get(key), key) for key in keys]


def number(value: Any, what: str) -> float:
    """Return `value` as a finite number. A decimal comma is read as a point. `what` is for messages."""
    if isinstance(value, str) and "," in value:
        whole, _, decimals = value.strip().partition(",")
        if len(decimals) == 3 and len(whole.lstrip("+-")) <= 3 and whole.lstrip("+-0"):
            raise BadFile(f"{what} is '{value}', whose comma may mark thousands", "Write it without a comma.")
        value = f"{whole}.{decimals}"
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        shown = "missing" if value in (None, "") else f"{str(value)[:40]!r}, not a number"
        raise BadFile(f"{what} is {shown}", "Correct the value, or remove that object.")
    return result


def optional_number(value: Any) -> float:
    """Return `value` as a number, or 0 if it is not one, such as free text in an attribute."""
    try:
        return number(value, "")
    except BadFile:
        return 0.0


def recorded_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Return the image size that a label file records, or None if it is missing or zero."""
    size = round(number(height or 0, "the height")), round(number(width or 0, "the width"))
    return size if min(size) > 0 else None


def flag(value: Any) -> bool:
    """Return whether a value means yes. Labelling tools write that as 1, 1.0, true or yes."""
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def checksum(path: str) -> int:
    """Return a checksum of a file's length and of 4 KiB from its middle. Whole images would take minutes."""
    with Path(path).open("rb") as file:
        length = file.seek(0, 2)
        file.seek(max(0, length // 2 - 2048))
        return zlib.crc32(b"%d " % length + file.read(4096))
