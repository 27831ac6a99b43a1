"""Bringing what earlier releases wrote up to today's formats. Each function takes any earlier version."""

import json
from pathlib import Path
from typing import Any

from frcnn.config import Config, override_config
from frcnn.data.splits.history import UNKNOWN, UNTRAINED
from frcnn.models.timm_models import TimmModel
from frcnn.utils.errors import UserError
from frcnn.weights.run_folder import RunFolder

WEIGHTS_VERSION = 2  # of model.safetensors
RECORD_VERSION = 2  # of run.json


def migrate_metadata(metadata: dict[str, str], path: Path) -> dict[str, str]:
    """The metadata of a weights file. Version 1 does not say which images were trained on."""
    version = int(metadata["format_version"])
    if version > WEIGHTS_VERSION:
        raise UserError(f"{path} has format version {version}. Upgrade frcnn to open it.")
    if version == 1:
        metadata = metadata | {"history": UNKNOWN.to_json(), "parts": "{}"}
    return {"picked_on": '""'} | metadata | {"format_version": str(WEIGHTS_VERSION)}


def migrate_record(record: dict[str, Any], run: RunFolder, fine_tuned: bool) -> dict[str, Any]:
    """`run.json`. Version 1 left no image out of training, and knew nothing of earlier weights' images."""
    version = record["format_version"]
    if version > RECORD_VERSION:
        raise UserError(f"{run.path} has format version {version}. Upgrade frcnn to resume it.")
    if version == 1:
        record = record | {
            "first_version": 1,
            "own": {},
            "division": {
                "left_out": [],
                "held_out": list(record["data"]["val"]) if run.holdout.exists() else None,
            },
            "inherited": (UNKNOWN if fine_tuned else UNTRAINED).to_json(),
        }
    return {"chosen": [], "budget": None} | record | {"format_version": RECORD_VERSION}


def with_frozen_stages(config: Config, record: dict[str, Any]) -> Config:
    """A run begun in version 1 froze the stages up to stride 4, even where that was the whole backbone."""
    model = config.model
    if record["first_version"] > 1 or not model.pretrained or model.frozen_stages is not None:
        return config
    body: Any = TimmModel(model.backbone, False).feature_extractor(
        None if model.fpn else config.anchors.strides[0]
    )
    count = sum(stride <= 4 for stride in body.feature_info.reduction()[:2])
    return override_config(config, [f"model.frozen_stages={count}"], stated=False)


def read_record(run: RunFolder, fine_tuned: bool) -> dict[str, Any]:
    try:
        return migrate_record(json.loads(run.record.read_bytes()), run, fine_tuned)
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(
            f"{run.record} is missing or damaged. Start anew with train.init_from={run.path}"
        ) from error
