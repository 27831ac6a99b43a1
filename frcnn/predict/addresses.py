"""Recognising a camera's number or a stream's URL among the inputs, and keeping a URL's password secret."""

import os
import re
from dataclasses import dataclass, field

from frcnn.utils.errors import UserError

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "rtp", "tcp", "udp")
LIKE_A_URL = re.compile(r"\s*(\w[\w+.-]+:[/\\]|[^/\\]*:[^/\\]+@)")  # also with a wrong or missing scheme
CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,2})")


@dataclass(frozen=True)
class Address:
    """Where a camera or a stream is. Use only `name` in messages and files."""

    name: str  # such as "camera 0" or "rtsp://10.0.0.5:554"
    target: int | str = field(repr=False)  # a camera's number, or a whole URL, which may hold a password

    @property
    def stem(self) -> str:
        """The name in a form that is safe as a file name."""
        return re.sub(r"[^\w.]+", "-", self.name).strip("-.")


def is_like_a_url(given: object) -> bool:
    """Return whether an argument may be a URL, and so must not be repeated in a message."""
    is_text = isinstance(given, str | os.PathLike)
    return is_text and bool(LIKE_A_URL.match(str(given))) and not os.path.lexists(str(given))


def as_address(given: object) -> Address | None:
    """Return the camera or the stream that an input stands for, or None for any other input.

    A number means a camera unless a file or a folder has that name.

    Example:
        >>> as_address("rtsp://admin:secret@10.0.0.5:554/live").name
        'rtsp://10.0.0.5:554'
    """
    if type(given) is int:
        return Address(f"camera {given}", given)
    if isinstance(given, str) and (camera := CAMERA.fullmatch(given)):
        is_a_file = given.isdigit() and os.path.lexists(given)
        return None if is_a_file else as_address(int(camera[1]))
    if not is_like_a_url(given):
        return None
    scheme, _, rest = str(given).strip().partition("://")
    if (scheme := scheme.lower()) not in SCHEMES or not rest:
        raise UserError(
            "An input looks like a URL, but is neither a stream nor an existing file. Give a stream as text "
            f"that starts with one of: {', '.join(f'{each}://' for each in SCHEMES)}."
        )
    return Address(f"{scheme}://{_host(rest)}", f"{scheme}://{rest}")


def _host(url: str) -> str:
    """Return the host and the port of a URL without its scheme, or "stream" if they cannot be told for sure.

    The path and the query are left out, because many cameras take their password there. An "@" after the
    first "/", "?" or "#" may belong to a password, so no part of such a URL is shown.
    """
    found = re.fullmatch(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)(?:[/?#][^@]*)?", url)
    return found[1] if found else "stream"
