"""Reading annotation files, within limits."""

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

from lxml import etree

from frcnn.data.problems import BadFile

MAX_JSON_BYTES = 4 << 30
MAX_TEXT_BYTES = 256 << 20
MAX_XML_BYTES = 32 << 20


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        size = Path(path).stat().st_size
        if size > limit:
            raise BadFile(f"{size >> 20} MiB is over the limit of {limit >> 20} MiB", "Split or remove it.")
        return Path(path).read_bytes()
    except OSError as error:
        raise BadFile(f"cannot be read ({error.strerror})", "Restore it or its permissions.") from error


def peek(path: str) -> str:
    """The start of a file, enough to tell what it is."""
    try:
        with Path(path).open("rb") as file:
            return _text(file.read(1 << 16), "replace").replace("\r", "\n")
    except OSError:
        return ""


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return _text(read_bytes(path, limit), "strict")
    except UnicodeDecodeError as error:
        raise BadFile("is not UTF-8 text", "Save it as UTF-8.") from error


def _text(data: bytes, errors: str) -> str:
    """UTF-8, unless the file declares UTF-16 by its byte order mark, as PowerShell's output does."""
    return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", errors)


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The lines that say something, stripped, with their numbers."""
    lines = enumerate((line.strip() for line in read_text(path).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]


def read_json(path: str | Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"malformed JSON ({error})", "Fix the file, or export it again.") from error


def read_xml(path: str, limit: int = MAX_XML_BYTES) -> etree._Element:
    data = read_bytes(path, limit)
    if "<!ENTITY" in _text(data, "replace"):
        raise BadFile("declares XML entities, which are refused", "Remove the DOCTYPE block.")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        return etree.fromstring(data.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadFile(
            f"malformed XML ({error.msg})",
            "Fix the file, or export it again. An encoding other than UTF-8 must be declared on line 1.",
        ) from error


def children(element: etree._Element | None) -> dict[str, etree._Element]:
    """By their tags, in lower case and without a namespace."""
    if element is None:
        return {}
    return {child.tag.rpartition("}")[2].lower(): child for child in element.iterchildren(etree.Element)}


def text_of(element: etree._Element | None) -> str:
    return "" if element is None else (element.text or "").strip()


def add_children(element: etree._Element, **texts: object) -> etree._Element:
    for tag, text in texts.items():
        etree.SubElement(element, tag).text = str(text)
    return element


def xml_text(root: etree._Element) -> str:
    return etree.tostring(root, encoding="utf-8", pretty_print=True, xml_declaration=True).decode()


def read_table(path: str, header: re.Pattern[str]) -> list[tuple[int, list[str]]]:
    """A CSV file's rows that are not empty, with their line numbers, from the first that has `header`."""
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
    """A finite number, given as one or as text. A decimal comma is read as a point."""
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
    """0 for what is no number, such as a user's own text in an attribute."""
    try:
        return number(value, "")
    except BadFile:
        return 0.0


def flag(value: Any) -> bool:
    """A yes or no as labelling tools write it: 1, 1.0, true or yes."""
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def checksum(path: str) -> int:
    """Of a file's length and 4 KiB from its middle. Reading every image whole would take minutes."""
    with Path(path).open("rb") as file:
        length = file.seek(0, 2)
        file.seek(max(0, length // 2 - 2048))
        return zlib.crc32(b"%d " % length + file.read(4096))
