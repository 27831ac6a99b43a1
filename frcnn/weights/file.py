"""The weights file: tensors, and in its metadata all that is needed to rebuild the model."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from frcnn.config import Config, dump_config, parse_config
from frcnn.data.splits.history import UNTRAINED, History
from frcnn.models.build import build_detector
from frcnn.models.detector import Detector
from frcnn.models.parts import Parts
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.weights.migrations import WEIGHTS_VERSION, migrate_metadata
from frcnn.weights.run_folder import RunFolder
from frcnn.weights.torchvision import read_torchvision

PLAIN = ("classes", "category_ids", "step", "total_steps", "held_out", "parts", "picked_on")  # kept as JSON
OPTIONAL = ("threshold", "class_thresholds")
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
    picked_on: str = ""  # the split whose score picked these weights among a run's
    class_thresholds: list[float] | None = None  # as `threshold`, for each class


def to_metadata(info: WeightsInfo) -> dict[str, str]:
    return {key: json.dumps(getattr(info, key)) for key in (*PLAIN, *OPTIONAL)} | {
        "format_version": str(WEIGHTS_VERSION),
        "config": dump_config(info.config),
        "history": info.history.to_json(),
    }


def save_weights(path: Path, model: Detector, info: WeightsInfo) -> None:
    metadata = to_metadata(info)
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    if len(metadata["history"]) > MAX_HISTORY:
        tensors["history"] = torch.frombuffer(bytearray(metadata.pop("history").encode()), dtype=torch.uint8)
    write_atomically(path, save(tensors, metadata))


def read_info(path: Path) -> WeightsInfo:
    """Of a weights file or a checkpoint."""
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is an exported model, for predict and eval. Give the run that it came from.")
    if (state := _checkpoint(path)) is not None:
        return _checkpoint_info(state, path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "history" in set(file.keys()):
                metadata["history"] = file.get_tensor("history").numpy().tobytes().decode()
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or is no weights file ({error}).") from error
    if "format_version" not in metadata or "classes" not in metadata:
        raise UserError(f"{path} was not written by frcnn. Give a run folder or its model.safetensors.")
    return from_metadata(metadata, path)


def is_torchvision(path: Path) -> bool:
    return _is_pickle(path) and _checkpoint(path) is None


def read_weights(path: Path) -> tuple[WeightsInfo, dict[str, Tensor]]:
    """A weights file or a checkpoint of frcnn's, or a state dict of torchvision's."""
    if not _is_pickle(path):
        return read_info(path), {key: tensor for key, tensor in load_file(path).items() if key != "history"}
    if (state := _checkpoint(path)) is not None:
        return _checkpoint_info(state, path), dict(state.get("average", state["model"]))
    config, classes, tensors = read_torchvision(path)
    return WeightsInfo(config, classes, list(range(1, len(classes) + 1)), 0, 0, {}), tensors


def from_metadata(metadata: dict[str, str], path: Path) -> WeightsInfo:
    metadata = migrate_metadata(metadata, path)
    return WeightsInfo(
        config=parse_config(metadata["config"], str(path)),
        history=History.from_json(metadata["history"]),
        **{key: json.loads(metadata.get(key, "null")) for key in OPTIONAL},
        **{key: json.loads(metadata[key]) for key in PLAIN},
    )


def _is_pickle(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth") and not path.is_dir()


def _checkpoint(path: Path) -> dict[str, Any] | None:
    """None for any other file. Its tensors are read only when they are used."""
    if not _is_pickle(path):
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError, EOFError, ValueError):
        return None
    return state if isinstance(state, dict) and {"format_version", "steps_done"} <= state.keys() else None


def _checkpoint_info(state: dict[str, Any], path: Path) -> WeightsInfo:
    """The first release's checkpoints leave it to the weights file of their run."""
    if "metadata" in state:
        return from_metadata(state["metadata"], path)
    if not (weights := RunFolder.of(path).weights).exists():
        raise UserError(
            f"{path} does not hold its classes and settings. Put it back into its run's checkpoints/."
        )
    return read_info(weights)._replace(step=state["steps_done"])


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
