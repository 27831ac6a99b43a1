"""A font for users' text, in whatever script, so that no letter is drawn as an empty box."""

from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

USUAL = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))  # Pillow's own has few letters


def legible(text: str, size: int, stand_in: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """One line, and a font that has all its letters. Without one, `stand_in` replaces each unknown run."""
    text = " ".join(text.split())
    if path := _font_with(frozenset(text).union("0123456789")):  # which makes one entry serve every score
        return text, _font(path, size)
    runs = groupby(text, lambda letter: _has(USUAL, letter))
    return "".join("".join(run) if known else stand_in for known, run in runs), _font(USUAL, size)


@lru_cache(maxsize=4096)
def _font_with(letters: frozenset[str]) -> str | None:
    def serves(path: str) -> bool:
        return all(_has(path, letter) for letter in letters)

    return USUAL if serves(USUAL) else next(filter(serves, _installed_fonts()), None)


def _installed_fonts() -> list[str]:
    """Upright ones of normal weight first. The Last Resort font has a box for every letter."""
    from matplotlib.font_manager import fontManager  # slow the first time, and seldom needed

    fonts = sorted(fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400))
    return list(dict.fromkeys(font.fname for font in fonts if "lastresort" not in font.fname.lower()))


def _has(path: str, letter: str) -> bool:
    return ord(letter) in _code_points(path)


@cache
def _code_points(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):  # a font that was removed, or is damaged
        if (font := FT2Font(path)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


@lru_cache(maxsize=16)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
