"""Creating timm models, with errors that a user can act on."""

from typing import Any

import timm
from torch import nn

from frcnn.config.model import Model
from frcnn.errors import UserError, did_you_mean


def create_timm_model(config: Model, load_pretrained: bool, **options: Any) -> Any:
    name = config.backbone
    check_backbone_name(name)
    if not (load_pretrained and config.pretrained):
        return timm.create_model(name, **options)
    if config.pretrained_file is not None:
        options["pretrained_cfg_overlay"] = {"file": str(config.pretrained_file)}
    try:
        model = timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub, the file formats and timm each raise types of their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise UserError(
            f"The pretrained weights of {name} could not be loaded from "
            f"{config.pretrained_file or 'the Hugging Face hub'}: {reason}\n"
            "Give a copy with model.pretrained_file=PATH, or start from random weights with "
            "model.pretrained=false."
        ) from error
    if config.pretrained_file is not None:
        _check_file_fits(model, config, options)
    return model


def check_backbone_name(name: str) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise UserError(f"model.backbone: timm has no model '{name}'.{hint}")
    known = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in known:
        hint = did_you_mean(name, known)
        raise UserError(f"model.backbone: {architecture} has no weights tagged '{tag}'.{hint}")


def _check_file_fits(model: nn.Module, config: Model, options: dict[str, Any]) -> None:
    """timm loads feature extractors leniently. A tensor that differs between two loads was not loaded."""
    again = timm.create_model(config.backbone, pretrained=True, **options).state_dict()
    missing = [key for key, tensor in model.state_dict().items() if not tensor.equal(again[key])]
    if missing:
        raise UserError(
            f"{config.pretrained_file} lacks {len(missing)} tensors of {config.backbone}, such as "
            f"{missing[0]}. Give model.pretrained_file the weights of that model."
        )
