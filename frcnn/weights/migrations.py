"""Reads what earlier releases wrote. Each function takes any version of its file.

Format 1 recorded no images. Format 2 kept thumbnails of them, file names and paths inside the weights.
Format 3 keeps those in the run folder.
"""

import base64
import json
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.config import Config, load_config, with_settings
from frcnn.config.yaml_text import parse_yaml
from frcnn.data.splits.history import UNKNOWN, History
from frcnn.data.splits.signatures import COARSE_FIELDS, SIGNATURE
from frcnn.models.timm_models import TimmModel
from frcnn.utils.errors import UserError
from frcnn.weights.run_folder import RunFolder

WEIGHTS_VERSION = 3  # of the metadata in weights, checkpoints and exports
RECORD_VERSION = 3  # of run.json
NOT_JSON = ("format_version", "config", "history", "precision", "weights_sha256")


def migrate_metadata(metadata: dict[str, str], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings in a weights file's metadata, and the values of its other fields."""
    version = int(metadata["format_version"])
    if version > WEIGHTS_VERSION:
        raise UserError(f"{path} has format version {version}. Upgrade frcnn to open it.")
    fields = {}
    for key in metadata.keys() - NOT_JSON:
        try:
            fields[key] = json.loads(metadata[key])
        except ValueError:
            continue  # Other tools add metadata of their own.
    if version < 3:
        return parse_yaml(metadata["config"], str(path)), fields | {"picked": bool(fields.get("picked_on"))}
    return json.loads(metadata["config"]), fields


def migrate_config(config: Config) -> Config:
    """Return a saved config, with each key that it lacks set so that the run behaves as it did before."""
    earlier = {"auto_limits": bool(config.detection.objectness_weight)}
    missing: dict[str, Any] = {
        key: value for key, value in earlier.items() if key not in config.model_fields_set
    }
    if "time_share" not in config.eval.model_fields_set:
        missing["eval.time_share"] = None
    return with_settings(config, missing, stated=True) if missing else config


def history_in_old_metadata(metadata: dict[str, str]) -> History:
    """Return the history that the metadata of format 1 or 2 holds."""
    history = _format_2_history(metadata["history"]) if "history" in metadata else UNKNOWN
    return history._replace(held_out=json.loads(metadata["held_out"]))


def history_in_old_record(record: dict[str, Any], fine_tuned: bool) -> History:
    """Return the history of the weights that a run started from, as far as its run.json knows it."""
    if "inherited" not in record:
        return History(complete=not fine_tuned)
    inherited = _format_2_history(record["inherited"])
    return History(inherited.trained, complete=inherited.complete)


def _format_2_history(text: str) -> History:
    fields = json.loads(text)
    for old_name, name in (("trained", "trained"), ("held_out", "validation")):
        coarse = np.frombuffer(zlib.decompress(base64.b64decode(fields.pop(old_name))), COARSE_FIELDS)
        fields[name] = np.zeros(len(coarse), SIGNATURE)
        fields[name][[field[0] for field in COARSE_FIELDS]] = coarse
    return History(**fields)


def read_record(run: RunFolder) -> dict[str, Any]:
    """Return the run's run.json in today's format."""
    try:
        return _migrate_record(json.loads(run.record.read_bytes()), run)
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(
            f"{run.record} is missing or damaged, so the run cannot be resumed. "
            f"Start a new run from its weights with train.init_from={run.path}"
        ) from error


def _migrate_record(record: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    version = record["format_version"]
    if version > RECORD_VERSION:
        raise UserError(f"{run.path} has format version {version}. Upgrade frcnn to resume it.")
    scored = list(record["data"]["val"])
    if version < 2:
        division = {"left_out": [], "held_out": scored if run.holdout.exists() else None}
        record = record | {"first_version": 1, "own": {}, "division": division}
    if version < 3:
        added: dict[str, Any] = {
            "run_id": uuid.uuid4().hex,
            "requested": {"settings": {}, "stated": []},
            "budget": None,
            "fine_tuning": None,
        }
        record = added | record | {"division": record["division"] | {"scored": scored}}
    return record | {"format_version": RECORD_VERSION}


def read_run_config(run: RunFolder, first_version: int = RECORD_VERSION) -> Config:
    """Return the settings of a run that began in the format `first_version`."""
    config = migrate_config(load_config(run.config))
    model = config.model
    if first_version > 1 or not model.pretrained or model.frozen_stages is not None:
        return config
    # Format 1 froze the stages up to stride 4, even where those were the whole backbone.
    stride = None if model.fpn else config.anchors.strides[0]
    body: Any = TimmModel(model.backbone, False).feature_extractor(stride)
    frozen = sum(stride <= 4 for stride in body.feature_info.reduction()[:2])
    return with_settings(config, {"model.frozen_stages": frozen})
