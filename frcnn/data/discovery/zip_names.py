"""Decoding the file names in a zip.

Many tools write names in their system's legacy encoding, such as GBK or Shift JIS, and the zip does not say
which encoding that was. The label files in the zip usually do, because they mention the images by name.
"""

import html
import logging
import re
import struct
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import unquote
from zipfile import ZipInfo

log = logging.getLogger(__name__)
UTF8_FLAG = 1 << 11
UNICODE_PATH_FIELD = 0x7075  # where some tools store a second copy of the name, in UTF-8
# If the label files do not decide, the first encoding that can decode all names is used. GB2312 is the common
# part of GBK, and comes first because GBK can also decode most Japanese names.
ENCODINGS = (
    *("gb2312", "cp932", "gbk", "cp949", "cp950"),
    *("cp437", "cp850", "cp852", "cp857", "cp866", "cp737", "cp862", "cp720", "cp775", "cp874"),
    *("cp1250", "cp1251", "cp1252"),
)


def member_names(zip_name: str, members: Sequence[ZipInfo], label_text: Callable[[], str]) -> list[str]:
    """Return the path of each member, with forward slashes.

    Args:
        zip_name: The zip's own name, for the warning that an encoding had to be guessed.
        members: The members of the zip.
        label_text: A function that returns the text of the zip's label files. It is called only if needed.
    """
    names = [_unicode_name(member) for member in members]
    if legacy := [name for name in names if isinstance(name, bytes)]:
        encoding = _find_encoding(zip_name, legacy, label_text())
    decoded = [name.decode(encoding) if isinstance(name, bytes) else name for name in names]
    # PowerShell writes backslashes. Replace them only now, because some two-byte characters hold that byte.
    return [name.partition("\0")[0].replace("\\", "/") for name in decoded]


def _unicode_name(member: ZipInfo) -> str | bytes:
    """Return the member's name as text if it is stored in UTF-8, and otherwise as the stored bytes."""
    if member.flag_bits & UTF8_FLAG:
        return member.orig_filename
    stored, extra = member.orig_filename.encode("cp437"), member.extra  # zipfile has decoded it as cp437
    while len(extra) >= 4:
        field, size = struct.unpack("<HH", extra[:4])
        if field == UNICODE_PATH_FIELD:
            stored = extra[9 : 4 + size] or stored  # a version and a checksum come before the name
        extra = extra[4 + size :]
    try:
        return stored.decode()  # macOS and Linux write UTF-8 without setting the flag
    except UnicodeDecodeError:
        return stored


def _find_encoding(zip_name: str, names: Sequence[bytes], label_text: str) -> str:
    """Return the encoding under which the label files mention the most names."""
    mentioned, matches = _non_ascii_parts(_unescaped(label_text)), {}
    for encoding in ENCODINGS:
        with suppress(UnicodeDecodeError):
            matches[encoding] = len(mentioned & _non_ascii_parts(b"\n".join(names).decode(encoding)))
    best = max(matches, key=lambda encoding: matches[encoding])
    if not matches[best]:
        log.warning(
            "The file names in %s are not in UTF-8, so they were read as %s, such as '%s'. "
            "If that name is garbled, unpack the zip yourself and give the folder.",
            zip_name,
            best,
            names[-1].decode(best),
        )
    return best


def _unescaped(text: str) -> str:
    """Return the text with the escapes of JSON, XML and URLs replaced by their characters."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text)
    return unquote(html.unescape(text))


def _non_ascii_parts(text: str) -> set[str]:
    return set(re.findall(r"[^\x00-\x7f\ufffd]+", unicodedata.normalize("NFC", text)))
