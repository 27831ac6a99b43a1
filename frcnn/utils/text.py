"""Making text from users' files safe to show in a terminal."""

import re

CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with escapes in place of control codes and invalid UTF-8 bytes. Newlines stay."""
    return CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)
