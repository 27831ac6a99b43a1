"""Choosing a font for a user's text in any script, so that no letter is drawn as an empty box."""

from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

# Matplotlib ships this font, which has many more letters than Pillow's default font.
DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


def legible(text: str, size: int, stand_in: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `text` as one line, and an installed font of `size` pixels that has all of its letters.

    If there is no such font, each run of letters that the default font lacks is replaced by `stand_in`.
    """
    text = " ".join(text.split())
    # With every digit added, captions that differ only in their score share one entry of the cache.
    if path := _font_with(frozenset(text).union("0123456789")):
        return text, _font(path, size)
    runs = groupby(text, lambda letter: _has(DEFAULT_FONT, letter))
    return "".join("".join(run) if known else stand_in for known, run in runs), _font(DEFAULT_FONT, size)


@lru_cache(maxsize=4096)
def _font_with(letters: frozenset[str]) -> str | None:
    def has_all(path: str) -> bool:
        return all(_has(path, letter) for letter in letters)

    return DEFAULT_FONT if has_all(DEFAULT_FONT) else next(filter(has_all, _installed_fonts()), None)


def _installed_fonts() -> list[str]:
    """Return the paths of the installed fonts, with upright fonts of normal weight first.

    The Last Resort font is left out, because it claims every letter but draws each as a box.
    """
    from matplotlib.font_manager import fontManager  # this import is slow, and is seldom needed

    fonts = sorted(fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    return list(dict.fromkeys(font.fname for font in fonts if "lastresort" not in font.fname.lower()))


def _has(path: str, letter: str) -> bool:
    return ord(letter) in _code_points(path)


@cache
def _code_points(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):  # the font file may be missing or damaged
        if (font := FT2Font(path)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


@lru_cache(maxsize=16)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
