"""Commands that are printed for a user to copy into their shell."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:=/\\+-]+")


def command_line(words: Iterable[object]) -> str:
    """Return the words as one command, quoted for this system's shell.

    On Windows, the quoting works in both cmd.exe and PowerShell. They give a meaning to more characters than
    `subprocess.list2cmdline` quotes, such as `<`, `&` and the comma.
    """
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(_quote_for_windows(str(word)) for word in words)


def _quote_for_windows(word: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # Backslashes are doubled only where a quotation mark follows them, and that includes the closing one.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
