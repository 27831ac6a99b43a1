"""The weights file: tensors, and in its metadata all that is needed to rebuild the model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from frcnn.atomic import write_atomically
from frcnn.config import Config, dump_config, parse_config
from frcnn.data.history import UNTRAINED, History
from frcnn.errors import UserError
from frcnn.models.build import build_detector
from frcnn.models.detector import Detector
from frcnn.models.parts import Parts
from frcnn.weights.migrations import WEIGHTS_VERSION, migrate_metadata
from frcnn.weights.torchvision import read_torchvision

PLAIN = ("classes", "category_ids", "step", "total_steps", "held_out", "parts")  # kept as JSON
MAX_HISTORY = 64 << 20  # in the metadata, which safetensors limits to 100 MB. A longer one becomes a tensor.


class WeightsInfo(NamedTuple):
    config: Config
    classes: list[str]
    category_ids: list[int]  # the training data's own id for each class
    step: int  # optimiser steps taken
    total_steps: int
    held_out: Mapping[str, tuple[str, int]]  # the images kept from training for want of a validation split
    history: History = UNTRAINED
    parts: Mapping[str, str] = {}  # what the caller's own parts are called
    threshold: float | None = None  # the score with the best F1 in the final validation


def save_weights(path: Path, model: Detector, info: WeightsInfo) -> None:
    metadata = {key: json.dumps(getattr(info, key)) for key in (*PLAIN, "threshold")}
    metadata |= {"format_version": str(WEIGHTS_VERSION), "config": dump_config(info.config)}
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    if len(history := info.history.to_json()) <= MAX_HISTORY:
        metadata["history"] = history
    else:
        tensors["history"] = torch.frombuffer(bytearray(history.encode()), dtype=torch.uint8)
    write_atomically(path, save(tensors, metadata))


def read_info(path: Path) -> WeightsInfo:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "history" in set(file.keys()):
                metadata["history"] = file.get_tensor("history").numpy().tobytes().decode()
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or is no weights file ({error}).") from error
    if "format_version" not in metadata or "classes" not in metadata:
        raise UserError(f"{path} was not written by frcnn. Give a run folder or its model.safetensors.")
    metadata = migrate_metadata(metadata, path)
    return WeightsInfo(
        config=parse_config(metadata["config"], str(path)),
        history=History.from_json(metadata["history"]),
        threshold=json.loads(metadata.get("threshold", "null")),
        **{key: json.loads(metadata[key]) for key in PLAIN},
    )


def is_torchvision(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth") and not path.is_dir()


def read_weights(path: Path) -> tuple[WeightsInfo, dict[str, Tensor]]:
    """A file of frcnn's, or a state dict of torchvision's."""
    if not is_torchvision(path):
        return read_info(path), {key: tensor for key, tensor in load_file(path).items() if key != "history"}
    config, classes, tensors = read_torchvision(path)
    return WeightsInfo(config, classes, list(range(1, len(classes) + 1)), 0, 0, {}), tensors


def load_model(
    tensors: Mapping[str, Tensor], config: Config, num_classes: int, parts: Parts | None = None
) -> Detector:
    """The saved weights in a model of `config`, which may differ from the saved one in its thresholds."""
    model = build_detector(config, num_classes, load_pretrained=False, parts=parts)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            "The weights do not fit these settings. Remove any overrides that change the network"
            f"{', and pass parts of the same shapes as in training' if parts and parts.names() else ''}."
        ) from error
    return model.eval()
