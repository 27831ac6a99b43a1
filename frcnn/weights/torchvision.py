"""Converts a state dict of torchvision's `fasterrcnn_resnet50_fpn` to frcnn's names and tensor layouts.

configs/torchvision.yaml has the settings that make frcnn compute what torchvision does.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from frcnn.config import Config, with_settings
from frcnn.config.loading import load_config, shipped_configs
from frcnn.utils.errors import UserError

COCO = FasterRCNN_ResNet50_FPN_Weights.COCO_V1
WRAPPERS = ("model", "state_dict", "model_state_dict")  # where training scripts put the weights
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and standard deviation
CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"


class Converted(NamedTuple):
    config: Config
    classes: list[str]
    tensors: dict[str, Tensor]


def read_torchvision(path: Path) -> Converted:
    """Return the settings, class names and tensors that run the torchvision model in the file."""
    state = _state_dict(path)
    # The COCO weights have frozen norms with eps 0. A norm that counts batches is BatchNorm2d, with eps 1e-5.
    counting = any(key.endswith("num_batches_tracked") for key in state)
    config = load_config(shipped_configs()["torchvision"])
    if counting:
        config = with_settings(config, {"model.norm_eps": 1e-5}, stated=True)
    try:
        tensors = _renamed(state)
    except (KeyError, RuntimeError, ValueError) as error:
        raise _not_supported(path) from error

    count = len(state[CLASSIFIER]) - 1
    names = COCO.meta["categories"][1:] if count == 90 else ["N/A"] * count
    classes = [str(number) if name == "N/A" else name for number, name in enumerate(names, start=1)]
    return Converted(config, classes, tensors)


def _state_dict(path: Path) -> dict[str, Tensor]:
    try:
        saved: Any = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged or foreign file can raise nearly anything
        raise UserError(
            f"{path} is damaged, or holds more than tensors, which is not safe to load. "
            "Save it with torch.save(model.state_dict(), PATH)."
        ) from error
    inner = (saved.get(key) for key in WRAPPERS) if isinstance(saved, Mapping) else ()
    for candidate in (saved, *inner):
        if isinstance(candidate, Mapping):
            for prefix in ("", "module.", "model."):
                if prefix + CLASSIFIER in candidate:
                    return {key.removeprefix(prefix): tensor for key, tensor in candidate.items()}
    raise _not_supported(path)


def _not_supported(path: Path) -> UserError:
    return UserError(
        f"{path} is not a state dict of torchvision's fasterrcnn_resnet50_fpn. The _v2 and MobileNet models "
        "are not supported. Give such a state dict, a run folder, or a run's model.safetensors."
    )


def _renamed(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under frcnn's names, in the layouts that its layers use."""
    # Newer torchvision wraps these convolutions in a Sequential or two.
    state = {
        re.sub(r"(_blocks\.\d|head\.conv)(\.0)+\.", r"\1.", key): tensor for key, tensor in state.items()
    }
    widths = len(state["backbone.body.layer1.0.bn3.bias"]), len(state["roi_heads.box_head.fc7.bias"])
    if widths != (256, 1024):
        raise ValueError("The layers do not have the widths of fasterrcnn_resnet50_fpn.")
    tensors = {key: tensor for key, tensor in state.items() if key.startswith("backbone.body.")}
    for key in [key for key in tensors if key.endswith("running_var")]:
        tensors[key.replace("running_var", "num_batches_tracked")] = torch.tensor(0)

    tensors["backbone.mean"], tensors["backbone.std"] = 255 * torch.tensor(IMAGENET)

    layers = {
        "rpn_head.conv": "rpn.head.conv",
        "roi_head.trunk.1": "roi_heads.box_head.fc6",
        "roi_head.trunk.4": "roi_heads.box_head.fc7",
        "roi_head.classify": "roi_heads.box_predictor.cls_score",
    }
    for level, stride in enumerate((4, 8, 16, 32)):
        layers[f"fpn.lateral.{stride}"] = f"backbone.fpn.inner_blocks.{level}"
        layers[f"fpn.output.{stride}"] = f"backbone.fpn.layer_blocks.{level}"
    for kind in ("weight", "bias"):
        tensors |= {f"{ours}.{kind}": state[f"{theirs}.{kind}"] for ours, theirs in layers.items()}
        # In frcnn, each anchor shape's logit is next to its deltas, and the background class has no box.
        parts = (
            state[f"rpn.head.{name}.{kind}"].unflatten(0, (3, -1)) for name in ("cls_logits", "bbox_pred")
        )
        tensors[f"rpn_head.predict.{kind}"] = torch.cat(list(parts), dim=1).flatten(0, 1).squeeze()
        tensors[f"roi_head.regress.{kind}"] = state[f"roi_heads.box_predictor.bbox_pred.{kind}"][4:]
    channels_first = tensors["roi_head.trunk.1.weight"].unflatten(1, (256, 49))
    return tensors | {"roi_head.trunk.1.weight": channels_first.mT.flatten(1)}
