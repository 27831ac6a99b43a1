"""What a weights file says about its model.

Weights are for sharing, so their metadata holds only what is listed here. Everything that describes the
user's data stays in the run folder: see history_file.py.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from frcnn.config import Config
from frcnn.config.layers import Layer, from_layers
from frcnn.weights.history_file import read_private_settings
from frcnn.weights.migrations import WEIGHTS_VERSION, migrate_config, migrate_metadata
from frcnn.weights.run_folder import RunFolder

# Every key of these sections is shared. None of them can hold a path or the name of a file or a split.
SHARED_SECTIONS = (
    *("seed", "device", "precision", "runtime", "auto", "auto_limits", "input", "augment", "anchors"),
    *("rpn", "roi_head", "retinanet", "proposal", "anchor_target", "free_anchor", "proposal_target"),
    *("task", "mask_head", "detection", "eval"),
)
# Of the other sections, only these keys are shared.
SHARED_KEYS = {
    "model": (
        *("detector", "backbone", "pretrained", "frozen_stages", "frozen_norm", "norm_eps", "fpn"),
        *("fpn_channels", "normalise", "fpn_top"),
    ),
    "train": (
        *("epochs", "steps", "minutes", "replans", "patience", "batch_size", "accumulate", "optimizer", "lr"),
        *("backbone_lr", "layer_decay", "beta2", "momentum", "weight_decay", "warmup_steps", "schedule"),
        *("decay_at", "decay_factor", "clip_norm", "ema"),
    ),
}
SHARED_FIELDS = (
    *("classes", "category_ids", "step", "total_steps", "parts", "threshold", "class_thresholds", "picked"),
    *("training_scale", "run_id"),
)
LOCAL_BACKBONE = "local-dir:"  # timm's prefix for a model in a folder


class WeightsInfo(NamedTuple):
    """What is known about a model besides its tensors."""

    config: Config  # Away from their run folder, weights have the default for every key that is not shared.
    classes: list[str]
    category_ids: list[int]  # the training data's own id for each class
    step: int  # the number of optimiser steps taken
    total_steps: int
    parts: Mapping[str, str] = {}  # the names of the parts that were passed from Python
    threshold: float | None = None  # the score threshold with the best F1 in validation
    class_thresholds: list[float] | None = None  # the same for each class
    picked: bool = False  # whether the validation score selected these weights among those of their run
    training_scale: float | None = None  # the usual number of network pixels for one pixel of an image
    run_id: str | None = None  # a random name that ties the weights to their run folder
    history_file: Path | None = None  # the file on this machine that describes the training images; not saved


def to_metadata(info: WeightsInfo) -> dict[str, str]:
    """Return the metadata to save with the weights. It holds nothing of the user's images or paths."""
    return {field: json.dumps(getattr(info, field)) for field in SHARED_FIELDS} | {
        "format_version": str(WEIGHTS_VERSION),
        "config": json.dumps(split_settings(info.config)[0], ensure_ascii=False),
    }


def from_metadata(metadata: dict[str, str], path: Path) -> WeightsInfo:
    """Return the information in the metadata of the file `path`.

    If the file lies in its run folder, the private settings from history.npz are added.
    """
    settings, fields = migrate_metadata(metadata, path)
    history_file = RunFolder.of(path.resolve()).history
    private = read_private_settings(history_file, fields.get("run_id"))
    config = migrate_config(from_layers([Layer(settings, True), Layer(private or {}, True)], str(path)))
    info = WeightsInfo(config, **{field: fields[field] for field in SHARED_FIELDS if field in fields})
    if private is not None:
        return info._replace(history_file=history_file)
    return info._replace(history_file=path) if int(metadata["format_version"]) < 3 else info


def split_settings(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return two trees of settings: those that weights may hold, and those that stay in the run folder."""
    private = config.model_dump(mode="json")
    shared = {section: private.pop(section) for section in SHARED_SECTIONS}
    shared |= {name: {key: private[name].pop(key) for key in keys} for name, keys in SHARED_KEYS.items()}
    if config.model.backbone.startswith(LOCAL_BACKBONE):
        private["model"]["backbone"] = config.model.backbone
        shared["model"]["backbone"] = _architecture(Path(config.model.backbone.removeprefix(LOCAL_BACKBONE)))
    return shared, private


def _architecture(folder: Path) -> str:
    """Return timm's name for the model in a local folder, to share instead of the folder's path."""
    try:
        return str(json.loads((folder / "config.json").read_bytes())["architecture"])
    except (OSError, ValueError, KeyError):
        return "unknown"
