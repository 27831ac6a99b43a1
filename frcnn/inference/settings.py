"""The settings that trained weights run with: the run's own, the user's overrides, and defaults for tiles."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from frcnn.config import Config, flatten, override_config, with_settings
from frcnn.config.input import MAX_INPUT_SIDE
from frcnn.config.layers import parse_overrides
from frcnn.data.dataset import read_training_split
from frcnn.data.loader.transforms import input_size
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from frcnn.weights.metadata import WeightsInfo

log = logging.getLogger(__name__)
# The limits are never raised above these values, where NMS and the RoI head become too slow.
LIMIT_CEILINGS = {
    "proposal.pre_nms_test": 24000,
    "proposal.post_nms_test": 8000,
    "detection.max_detections": 8000,
}
MAX_TILE_ZOOM = 8  # the largest value of `input.tile_zoom`
MIN_TILE_SHARE = 0.5  # of a training image's shorter side; a smaller tile would cut most large objects


def resolve_config(
    trained: Config, overrides: Sequence[str], changes: Mapping[str, Any] | None = None
) -> tuple[Config, dict[str, int]]:
    """Return the config to run weights with, and the limits that were raised in it for large tiles.

    Args:
        trained: The config that the weights were trained with.
        overrides: The user's `key=value` strings.
        changes: More values by dotted key, which are applied after the overrides.
    """
    # A run that named its GPU must open on any machine, and fp32 gives the same boxes on every device.
    device = "auto" if trained.device.startswith(("cuda", "mps")) else trained.device
    portable = with_settings(trained, {"device": device, "precision": "fp32"})
    config = with_settings(override_config(portable, overrides), changes or {})
    raised = limits_for_tiles(trained, config, keep={*_keys_of(overrides), *(changes or {})})
    return with_settings(config, raised), raised


def limits_for_tiles(trained: Config, config: Config, keep: Collection[str] = ()) -> dict[str, int]:
    """Return higher limits on proposals and detections if a tile is larger than the training images were.

    A larger tile holds more objects, so the limits grow with its area. The keys in `keep` are left alone.
    """
    growth = (config.input.usual_side / trained.input.usual_side) ** 2 if config.input.tile else 1
    raised = {}
    for key, ceiling in LIMIT_CEILINGS.items():
        limit = attrgetter(key)(trained)
        if key not in keep and (wanted := min(round(limit * growth), ceiling)) > limit:
            raised[key] = wanted
    return raised


def default_tiling(info: WeightsInfo, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the settings with which tiles show objects at the size that the model saw in training.

    The result is empty unless the user asks for tiles, without a zoom, from a model that has no tiles.
    """
    trained, tile = info.config.input, override_config(info.config, overrides).input.tile
    if trained.tile or tile is None or "input.tile_zoom" in _keys_of(overrides):
        return {}
    scale = info.training_scale or _measure_training_scale(info)
    if scale is None:
        log.warning(
            "These weights do not record how much training resized the images, so tiles are not resized. "
            "For the right scale, set input.tile_zoom to %d divided by the shorter side of a training image.",
            trained.short_side,
        )
        return {}
    zoom = min(float(f"{scale:.3g}"), MAX_TILE_ZOOM)
    if zoom != 1:
        log.info("Tiles are resized as the training images were, with input.tile_zoom=%g.", zoom)
    if zoom >= 1 or tile * zoom >= MIN_TILE_SHARE * trained.short_side:
        return {"input.tile_zoom": zoom}
    larger = min(round(trained.short_side / zoom), MAX_INPUT_SIDE)
    log.warning(
        "The model would see a tile of %d px as only %.0f px, so input.tile was raised to %d, the size of a "
        "training image. To keep your tile size, also set input.tile_zoom.",
        *(tile, tile * zoom, larger),
    )
    return {"input.tile": larger, "input.tile_zoom": zoom}


def _measure_training_scale(info: WeightsInfo) -> float | None:
    """Return `training_scale` for weights too old to record it, or None if their images cannot be found."""
    if info.config.data.root is not None:
        with suppress(UserError):
            records = read_training_split(info.config, info.classes, silent).records
            scales = [
                input_size(each.height, each.width, info.config.input)[0] / each.height for each in records
            ]
            return float(np.median(scales)) if scales else None
    return None


def _keys_of(overrides: Sequence[str]) -> Collection[str]:
    return flatten(parse_overrides(overrides)).keys()
