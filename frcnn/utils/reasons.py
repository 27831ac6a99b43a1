"""Quoting another library's error in one of frcnn's messages."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, up to 200 characters, or its type if it has none."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
