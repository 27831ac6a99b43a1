"""The weights file: tensors, and in its metadata all that is needed to rebuild the model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from frcnn.atomic import write_atomically
from frcnn.config import Config, dump_config, parse_config
from frcnn.errors import UserError
from frcnn.models.build import build_detector
from frcnn.models.detector import Detector
from frcnn.weights.torchvision import read_torchvision

FORMAT_VERSION = 1


class WeightsInfo(NamedTuple):
    config: Config
    classes: list[str]
    category_ids: list[int]  # the training data's own id for each class
    step: int  # optimiser steps taken
    total_steps: int
    held_out: Mapping[str, tuple[str, int]]  # the images kept from training for want of a validation split


def save_weights(path: Path, model: Detector, info: WeightsInfo) -> None:
    metadata = {key: json.dumps(value) for key, value in info._asdict().items() if key != "config"}
    metadata |= {"format_version": str(FORMAT_VERSION), "config": dump_config(info.config)}
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    write_atomically(path, save(tensors, metadata))


def read_info(path: Path) -> WeightsInfo:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or is no weights file ({error}).") from error
    if "format_version" not in metadata or "classes" not in metadata:
        raise UserError(f"{path} was not written by frcnn. Give a run folder or its model.safetensors.")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {metadata['format_version']}. Upgrade frcnn to open it.")
    fields = {key: json.loads(metadata[key]) for key in WeightsInfo._fields if key != "config"}
    return WeightsInfo(config=parse_config(metadata["config"], str(path)), **fields)


def read_weights(path: Path) -> tuple[WeightsInfo, dict[str, Tensor]]:
    """A file of frcnn's, or a state dict of torchvision's."""
    if path.suffix.lower() not in (".pt", ".pth"):
        return read_info(path), load_file(path)
    config, classes, tensors = read_torchvision(path)
    return WeightsInfo(config, classes, list(range(1, len(classes) + 1)), 0, 0, {}), tensors


def load_model(tensors: Mapping[str, Tensor], config: Config, classes: int) -> Detector:
    """The saved weights in a model of `config`, which may differ from the saved one in its thresholds."""
    model = build_detector(config, classes, load_pretrained=False)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            "The weights do not fit these settings. Remove any overrides that change the network."
        ) from error
    return model.eval()
