"""What differs between a run and the command that would resume it."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frcnn.config import Config
from frcnn.data.files import checksum
from frcnn.data.records import Dataset, Record
from frcnn.errors import UserError

# Keys, and sections ending in a dot, that cannot change what is learnt. The fingerprint covers the data's.
HARMLESS = (
    *("device", "machine.device", "machine.precision", "rpn.sampled_backward", "model.pretrained_file"),
    *("eval.", "detection.", "proposal.pre_nms_test", "proposal.post_nms_test"),
    *("data.root", "data.format", "data.train", "data.val", "data.holdout", "data.workers", "data.on_"),
    *("train.compile", "train.log_every", "train.checkpoint_"),
)
DIVISION = ("train.accumulate", "machine.processes")
NAMED = 5  # images named in a message


def fingerprint(dataset: Dataset) -> dict[str, Any]:
    """The classes, and a checksum for each image in order."""
    images = {use: {str(r.id): _checksum(r) for r in split.records} for use, split in dataset.splits.items()}
    return {"classes": dataset.classes, **images}


def check_changes(
    folder: Path, before: Config, now: Config, record: dict[str, Any], new_record: dict[str, Any]
) -> list[str]:
    """Returns the changes that are accepted, and raises if there are others. The records are `run.json`'s."""
    old = dict(_flatten(before.model_dump(mode="json") | {"machine": record["machine"]}))
    new = dict(_flatten(now.model_dump(mode="json") | {"machine": new_record["machine"]}))
    changed = {key: f"{key}: {old[key]} -> {new[key]}" for key in new if old[key] != new[key]}
    # How a batch is divided changes only rounding, unless BatchNorm learns or there is dropout.
    divisible = now.model.norm_is_frozen and now.roi_head.kind != "vgg"
    harmless = [
        text for key, text in changed.items() if key.startswith(HARMLESS) or (divisible and key in DIVISION)
    ]
    data_before, data_now = record["data"], new_record["data"]
    refused = [text for text in changed.values() if text not in harmless]
    if data_before["classes"] != data_now["classes"]:
        refused.append(f"the classes: {data_before['classes']} -> {data_now['classes']}")
    refused += _image_changes("training", data_before["train"], data_now["train"])
    harmless += _image_changes("validation", data_before["val"], data_now["val"])
    if refused:
        lines = "".join(f"\n  {text}" for text in refused)
        raise UserError(
            f"{folder} cannot be resumed, because these changes would change its result:{lines}\n"
            f"Undo them, or start a new run from its weights: another --out, and train.init_from={folder}"
        )
    return harmless


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)


def _image_changes(use: str, before: dict[str, int], now: dict[str, int]) -> list[str]:
    kinds = {
        "added": [image for image in now if image not in before],
        "removed": [image for image in before if image not in now],
        "with other labels or pixels": [
            image for image in now if before.get(image, now[image]) != now[image]
        ],
    }
    changes = [
        f"{len(images)} {use} images {kind}: {', '.join(images[:NAMED])}{', ...' * (len(images) > NAMED)}"
        for kind, images in kinds.items()
        if images
    ]
    if not changes and list(before) != list(now):
        return [f"the order of the {use} images"]
    return changes


def _checksum(record: Record) -> int:
    assert record.path is not None
    frame = repr((checksum(record.path), record.height, record.width, record.orientation)).encode()
    return zlib.crc32(b"".join([frame, *(column.tobytes() for column in record.objects)]))
