"""The anchor layouts of well-known detectors, each written as an ordinary `anchors` section."""

import math
from collections.abc import Sequence
from typing import Any

from frcnn.config.anchors import Anchors


def presets() -> dict[str, Anchors]:
    """Return every preset by the name that `anchors=NAME` accepts."""
    yolo = [
        [(10, 13), (16, 30), (33, 23)],
        [(30, 61), (62, 45), (59, 119)],
        [(116, 90), (156, 198), (373, 326)],
    ]
    layouts: dict[str, dict[str, Any]] = {
        "fpn": {"scales": [8]},
        "torchvision": {"shapes": [_whole_corners(8 * stride) for stride in Anchors().strides]},
        "paper": {"strides": [16], "sizes": [128, 256, 512], "center_offset": 0.5},
        "retinanet": {"strides": [8, 16, 32, 64, 128], "octave_base_scale": 4, "scales_per_octave": 3},
        "ssd300": _ssd300([30, 60, 111, 162, 213, 264, 315]),
        "ssd300_paper": _ssd300([300 * (0.2 + (0.9 - 0.2) * level / 5) for level in range(7)]),
        "yolov3": {"strides": [8, 16, 32], "shapes": yolo, "center_offset": 0.5},
    }
    return {name: Anchors(**layout) for name, layout in layouts.items()}


def _whole_corners(size: int) -> list[tuple[int, int]]:
    """Return torchvision's three shapes of `size`, whose corners are rounded to whole pixels."""
    return [(2 * round(size / 2 / ratio**0.5), 2 * round(size / 2 * ratio**0.5)) for ratio in (0.5, 1, 2)]


def _ssd300(sizes: Sequence[float]) -> dict[str, Any]:
    """Return SSD's layout. A level has a square, a square halfway to the next size, and 2 or 4 rectangles."""
    shapes = []
    for level, size in enumerate(sizes[:-1]):
        between = math.sqrt(size * sizes[level + 1])
        ratios = (2, 1 / 2, 3, 1 / 3) if level in (1, 2, 3) else (2, 1 / 2)
        oblongs = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        shapes.append([(size, size), (between, between), *oblongs])
    return {"strides": [8, 16, 32, 64, 100, 300], "shapes": shapes, "center_offset": 0.5}
