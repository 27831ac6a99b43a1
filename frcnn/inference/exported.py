"""An exported graph as a model, and the settings that are plain numbers in it."""

from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from frcnn.config import Config
from frcnn.config.loading import flatten
from frcnn.data.loader.tiles import Window
from frcnn.inference.runtimes import RUNTIMES, start_session
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError

if TYPE_CHECKING:
    import onnx

THRESHOLD = "score_threshold"
# Keys, and sections ending in a dot, that can differ from the export's. So can the sizes, unless fixed.
FREE = (
    "data.",
    "eval.",
    "runtime",
    "input.pixel_range",
    "input.tile_overlap",
    "detection.score_threshold",
    "detection.class_thresholds",
)
SIZES = ("input.short_side", "input.long_side", "input.tile")


def graph_settings(config: Config) -> dict[str, float]:
    """By the name of their constants. A `zoom` of 0 resizes to the two sides."""
    size = config.input
    return {
        "frame.short_side": size.short_side,
        "frame.long_side": size.longest,
        "frame.zoom": size.zoom_in_thousandths if size.tile else 0,
        THRESHOLD: config.detection.score_threshold,
    }


def with_settings(graph: "onnx.ModelProto", config: Config) -> "onnx.ModelProto":
    from onnx import numpy_helper

    changed, settings = deepcopy(graph), graph_settings(config)
    for constant in changed.graph.initializer:
        if constant.name in settings:
            value = np.array(settings[constant.name], numpy_helper.to_array(constant).dtype)
            constant.CopyFrom(numpy_helper.from_array(value, constant.name))
    return changed


def check_settings(exported: Config, now: Config, has_fixed_size: bool, file: Path) -> None:
    before, after = (flatten(each.model_dump(mode="json")) for each in (exported, now))
    free = FREE if has_fixed_size else (*FREE, *SIZES)
    changed = [key for key, value in after.items() if value != before.get(key) and not key.startswith(free)]
    if "device" in changed and now.device != "auto":
        raise UserError(f"frcnn runs {file} on the CPU alone. Remove device={now.device}, or give the run.")
    if "precision" in changed:
        raise UserError(f"The precision of {file} is built in. Choose it with frcnn export --precision.")
    if fixed := [key for key in changed if key != "device"]:
        raise UserError(
            f"{file} has {' and '.join(fixed)} built in. Give that setting to frcnn export instead."
        )


def fixed_size(graph: "onnx.ModelProto") -> tuple[int, int] | None:
    """The height and width of a graph that takes no others."""
    *_, height, width, _ = (each.dim_value for each in graph.graph.input[0].type.tensor_type.shape.dim)
    return (height, width) if height else None


class ExportedModel:
    def __init__(self, graph: "onnx.ModelProto", config: Config, runtime: str) -> None:
        """`config` gives the `graph_settings`."""
        self.runtime, self.size = RUNTIMES[runtime], fixed_size(graph)
        self.takes_batch = graph.graph.input[0].name == "images"
        self.session = start_session(with_settings(graph, config).SerializeToString(), runtime)

    def require_size(self, window: Window, file: str | None) -> None:
        x1, y1, x2, y2 = window
        if self.size and (y2 - y1, x2 - x1) != self.size:
            raise UserError(
                f"{file}: " * bool(file) + f"The model takes images of {self.size[1]}×{self.size[0]} alone, "
                f"and this one is {x2 - x1}×{y2 - y1}. Resize it, or export without --size."
            )

    def detect(self, pixels: np.ndarray, window: Window) -> Instances:
        """In one window of the image, with the boxes in the image's pixels."""
        x1, y1, x2, y2 = window
        (result,) = self.detect_batch(pixels[None, y1:y2, x1:x2])
        return result.replace(boxes=(result.boxes + [x1, y1] * 2).clip([x1, y1] * 2, [x2, y2] * 2))

    def detect_batch(self, images: np.ndarray) -> list[Instances]:
        """`images` is `[B, H, W, 3]` uint8 RGB."""
        images = np.ascontiguousarray(images)
        if not self.takes_batch:
            return [_result(*self.session(image)) for image in images]
        padded = zip(*self.session(images), strict=True)
        return [_result(*(column[:count] for column in columns)) for *columns, count in padded]


def _result(*columns: np.ndarray) -> Instances:
    boxes, scores, labels = columns
    return Instances(boxes=boxes.astype(np.float64), scores=scores.astype(np.float64), labels=labels)
