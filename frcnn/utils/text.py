"""Users' text, made safe to show."""

import re

CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control codes but newlines, and the bytes of a file name that are not UTF-8."""
    return CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)
