"""Saves and opens weights: frcnn's safetensors files, its checkpoints, and torchvision's state dicts."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from frcnn.config import Config
from frcnn.models.build import build_detector
from frcnn.models.detector import Detector
from frcnn.models.parts import Parts
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.weights.metadata import WeightsInfo, from_metadata, to_metadata
from frcnn.weights.run_folder import RunFolder
from frcnn.weights.torchvision import read_torchvision

OLD_HISTORY = "history"  # Format 2 saved a very long history as a tensor of this name.


def save_weights(path: Path, model: Detector, info: WeightsInfo) -> None:
    """Write the model's tensors and the shareable part of `info` as a safetensors file."""
    write_atomically(path, _serialised(model.state_dict(), info))


def shareable_copy(path: Path, run_id: str | None = None) -> bytes:
    """Return the bytes of a safetensors copy of `path` that holds nothing of the user's images or paths.

    With `run_id`, the copy is marked as belonging to that run, so that it finds the run's history.npz.
    """
    info, tensors = read_weights(path)
    return _serialised(tensors, info._replace(run_id=run_id or info.run_id))


def _serialised(tensors: Mapping[str, Tensor], info: WeightsInfo) -> bytes:
    return save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, to_metadata(info))


def read_info(path: Path) -> WeightsInfo:
    """Return what a weights file or a checkpoint says about its model, without reading the tensors."""
    return from_metadata(read_metadata(path), path)


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a weights file or a checkpoint, in the format that it was written in."""
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an exported model, so only predict and eval accept it. Give its run folder."
        )
    if (state := _checkpoint(path)) is not None:
        if "metadata" in state:
            return dict(state["metadata"])
        # A checkpoint of format 1 has no metadata, so it is taken from the weights of the same run.
        if not (weights := RunFolder.of(path).weights).exists():
            raise UserError(
                f"{path} does not hold its classes and settings. Put it back into RUN/checkpoints/."
            )
        return read_metadata(weights) | {"step": str(state["steps_done"])}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if OLD_HISTORY in set(file.keys()):
                metadata[OLD_HISTORY] = file.get_tensor(OLD_HISTORY).numpy().tobytes().decode()
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a weights file ({error}). Copy it again.") from error
    if "format_version" not in metadata or "classes" not in metadata:
        raise UserError(f"{path} was not written by frcnn. Give a run folder or its model.safetensors.")
    return metadata


def is_torchvision(path: Path) -> bool:
    """Return whether the file is a PyTorch pickle that is not one of frcnn's checkpoints."""
    return _is_pickle(path) and _checkpoint(path) is None


def read_weights(path: Path) -> tuple[WeightsInfo, dict[str, Tensor]]:
    """Return the description and the tensors of a weights file, a checkpoint or a torchvision state dict."""
    if not _is_pickle(path):
        return read_info(path), {key: tensor for key, tensor in load_file(path).items() if key != OLD_HISTORY}
    if (state := _checkpoint(path)) is not None:
        return read_info(path), dict(state.get("average", state["model"]))
    config, classes, tensors = read_torchvision(path)
    return WeightsInfo(config, classes, list(range(1, len(classes) + 1)), step=0, total_steps=0), tensors


def _is_pickle(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth") and not path.is_dir()


def _checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the content of one of frcnn's checkpoints, or None for any other file. Tensors load lazily."""
    if not _is_pickle(path):
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError, EOFError, ValueError):
        return None
    return state if isinstance(state, dict) and {"format_version", "steps_done"} <= state.keys() else None


def load_model(
    tensors: Mapping[str, Tensor], config: Config, num_classes: int, parts: Parts | None = None
) -> Detector:
    """Return a model of `config` with the saved tensors, in evaluation mode."""
    model = build_detector(config, num_classes, load_pretrained=False, parts=parts)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(
            "The weights do not fit these settings. Remove any overrides that change the network"
            f"{', and pass parts of the same shapes as in training' if parts and parts.names() else ''}."
        ) from error
    return model.eval()
