"""Running an exported ONNX graph, and changing the few settings that are constants in it."""

from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from frcnn.config import Config, flatten
from frcnn.data.loader.tiles import Window
from frcnn.inference.runtimes import RUNTIMES, start_session
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError

if TYPE_CHECKING:
    import onnx

# These names are stored in exported files, so they cannot change.
THRESHOLD = "score_threshold"
COUNTS = "counts"  # the output that gives the number of detections in each image of a padded batch
PROCESSING_PREFIX = "frame."  # of the values that belong to pre- and post-processing
TILE, OVERLAP = "tile_side", "tile_overlap"  # only a graph that cuts the image into tiles has these
IN_FLOAT64 = ("boxes", "scores", "corners")  # the outputs that the engine holds in double precision

# The keys that can be overridden after export. One that ends in a dot stands for a whole section.
CHANGEABLE_KEYS = (
    "data.",
    "eval.",
    "runtime",
    "input.pixel_range",
    "input.tile_overlap",
    "detection.score_threshold",
    "detection.class_thresholds",
)
SIZE_KEYS = ("input.short_side", "input.long_side", "input.tile")  # changeable too, unless the size is fixed


def graph_settings(config: Config) -> dict[str, float]:
    """Return the settings that are constants in a graph, by name. The zoom is 0 without tiles."""
    size = config.input
    return {
        f"{PROCESSING_PREFIX}short_side": size.short_side,
        f"{PROCESSING_PREFIX}long_side": size.longest,
        f"{PROCESSING_PREFIX}zoom": size.zoom_in_thousandths if size.tile else 0,
        TILE: size.tile or 1 << 24,  # larger than any image
        OVERLAP: size.overlap,
        THRESHOLD: config.detection.score_threshold,
    }


def with_graph_settings(graph: "onnx.ModelProto", config: Config) -> "onnx.ModelProto":
    """Return a copy of `graph` whose constants have the `graph_settings` of `config`."""
    from onnx import numpy_helper

    changed, settings = deepcopy(graph), graph_settings(config)
    for constant in changed.graph.initializer:
        if constant.name in settings:
            value = np.array(settings[constant.name], numpy_helper.to_array(constant).dtype)
            constant.CopyFrom(numpy_helper.from_array(value, constant.name))
    return changed


def check_settings(exported: Config, wanted: Config, has_fixed_size: bool, file: Path) -> None:
    """Raise a `UserError` if `wanted` changes a setting that is built into the exported `file`."""
    before, after = (flatten(each.model_dump(mode="json")) for each in (exported, wanted))
    free = CHANGEABLE_KEYS if has_fixed_size else (*CHANGEABLE_KEYS, *SIZE_KEYS)
    changed = [key for key, value in after.items() if value != before.get(key) and not key.startswith(free)]
    if "device" in changed and wanted.device != "auto":
        raise UserError(
            f"frcnn runs {file} only on the CPU. Remove device={wanted.device}, or give the run folder."
        )
    if "precision" in changed:
        raise UserError(f"The precision of {file} is built in. Choose it with frcnn export --precision.")
    if built_in := [key for key in changed if key != "device"]:
        raise UserError(
            f"{file} has {' and '.join(built_in)} built in. Give that setting to frcnn export instead."
        )


def merges_tiles(graph: "onnx.ModelProto") -> bool:
    """Return whether `graph` cuts an image into tiles and merges their detections by itself."""
    return any(constant.name == TILE for constant in graph.graph.initializer)


def fixed_size(graph: "onnx.ModelProto") -> tuple[int, int] | None:
    """Return the height and width of the images that `graph` takes, or None if it takes any size."""
    *_, height, width, _ = (each.dim_value for each in graph.graph.input[0].type.tensor_type.shape.dim)
    return (height, width) if height else None


class ExportedModel:
    """An exported graph, loaded into `runtime` with the input size and the score threshold of `config`."""

    def __init__(self, graph: "onnx.ModelProto", config: Config, runtime: str) -> None:
        self.runtime, self.size = RUNTIMES[runtime], fixed_size(graph)
        self.output_names = [each.name for each in graph.graph.output]
        self.session = start_session(with_graph_settings(graph, config).SerializeToString(), runtime)

    def require_size(self, window: Window, file: str | None) -> None:
        """Raise a `UserError` if the graph has a fixed size, and this window of an image has another."""
        x1, y1, x2, y2 = window
        if self.size and (y2 - y1, x2 - x1) != self.size:
            raise UserError(
                f"{file}: " * bool(file) + f"The model takes only images of {self.size[1]}×{self.size[0]}, "
                f"but this one is {x2 - x1}×{y2 - y1}. Resize it, or export without --size."
            )

    def detect(self, pixels: np.ndarray, window: Window) -> Instances:
        """Return the detections in one window of an image, in the pixels of the whole image."""
        x1, y1, x2, y2 = window
        (found,) = self.detect_batch(pixels[None, y1:y2, x1:x2])
        return found.transformed(GeometricTransform(offset=(x1, y1))).clipped(window)

    def detect_batch(self, images: np.ndarray) -> list[Instances]:
        """Return the detections in each of `images`, which is `[B, H, W, 3]` uint8 RGB."""
        if COUNTS not in self.output_names:
            return [Instances(**self._run(image)) for image in images]
        outputs = self._run(images)
        counts = outputs.pop(COUNTS)
        return [
            Instances(**{name: column[image, :count] for name, column in outputs.items()})
            for image, count in enumerate(counts)
        ]

    def _run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Return the outputs by name. Each but `COUNTS` is a field of `Instances`."""
        outputs = zip(self.output_names, self.session(np.ascontiguousarray(pixels)), strict=True)
        return {name: each.astype(np.float64) if name in IN_FLOAT64 else each for name, each in outputs}
