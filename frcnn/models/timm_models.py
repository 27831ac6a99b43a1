"""Creating timm models, with errors that a user can act on."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from torch import nn

from frcnn.utils.errors import UserError, did_you_mean, first_line

# Some model families are built for one image size. One of these options makes them accept any size.
ANY_SIZE_OPTIONS = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


@dataclass(frozen=True)
class TimmModel:
    """The name of a timm model, and where its initial weights come from."""

    name: str
    pretrained: bool
    file: Path | None = None  # pretrained weights to load instead of downloading them

    def create(self, **options: Any) -> Any:
        """Return the model. The `options` are passed to `timm.create_model`."""
        name = check_backbone_name(self.name)
        if not self.pretrained and ":" not in name:
            return timm.create_model(name, **options)
        if self.pretrained and self.file is not None:
            options["pretrained_cfg_overlay"] = {"file": str(self.file)}
        try:
            model = timm.create_model(name, pretrained=self.pretrained, **options)
        except Exception as error:  # the hub, the file formats and timm each raise types of their own
            if isinstance(error, TypeError) and not self.pretrained:
                raise  # an option that this family does not have
            raise UserError(
                f"The pretrained weights of {name} could not be loaded from "
                f"{self.file or 'the Hugging Face hub'}: {first_line(error)}\n"
                "Give a local copy with model.pretrained_file=PATH, or use random weights with "
                "model.pretrained=false."
            ) from error
        if self.pretrained and self.file is not None:
            self._check_file_fits(model, name, options)
        return model

    def feature_extractor(self, last_stride: int | None) -> nn.Module:
        """Return the model as a network that outputs feature maps, without the stages after `last_stride`."""
        untrained = TimmModel(self.name, False)
        options: dict[str, Any] = {"features_only": True}
        try:
            blank = untrained.create(**options)
        except (RuntimeError, AttributeError, TypeError) as error:
            raise UserError(
                f"timm gives no feature maps for {self.name} ({error}). Choose another model.backbone."
            ) from error
        if blank.pretrained_cfg.get("fixed_input_size"):
            for extra in ANY_SIZE_OPTIONS:
                with suppress(TypeError):
                    untrained.create(**options, **extra)
                    options |= extra
                    break
        if last_stride is not None:
            strides = blank.feature_info.reduction()
            indices = zip(blank.feature_info.out_indices, strides, strict=True)
            if last_stride in strides:
                options["out_indices"] = [index for index, stride in indices if stride <= last_stride]
        return self.create(**options)

    def _check_file_fits(self, model: nn.Module, name: str, options: dict[str, Any]) -> None:
        """Raise a `UserError` if the weights file lacks tensors of the model, which timm does not report.

        A missing tensor keeps its random initial value, so it differs between two loads.
        """
        again = timm.create_model(name, pretrained=True, **options).state_dict()
        missing = [key for key, tensor in model.state_dict().items() if not tensor.equal(again[key])]
        if missing:
            raise UserError(
                f"{self.file} lacks {len(missing)} tensors of {name}, such as {missing[0]}. "
                "Set model.pretrained_file to a file with the weights of that model."
            )


def check_backbone_name(name: str) -> str:
    """Return the name to pass to timm, or raise a `UserError` if timm has no such model.

    The hub prefix is removed from timm's own models, so that building them needs no network connection.
    """
    plain = re.sub(r"^(hf[-_]hub:)?timm/", "", name)
    architecture, _, tag = plain.partition(".")
    known = timm.list_pretrained(f"{architecture}.*") if timm.is_model(architecture) else []
    if plain not in known and name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return name
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise UserError(f"model.backbone: timm has no model '{name}'.{hint}")
    if tag and plain not in known:
        hint = did_you_mean(plain, known)
        raise UserError(f"model.backbone: {architecture} has no weights tagged '{tag}'.{hint}")
    return plain
