"""Raising the default limits to suit crowded images, so that no object is lost to a count."""

from collections.abc import Iterable

from frcnn.config import Config, override_config
from frcnn.data.records import Record

# Boxes to allow for each object of the fullest image. One object needs several proposals to get a good one.
PER_OBJECT = {
    "proposal.pre_nms_train": 8,
    "proposal.pre_nms_test": 8,
    "proposal.post_nms_train": 4,
    "proposal.post_nms_test": 4,
    "detection.max_detections": 1.5,
}


def most_objects(records: Iterable[Record]) -> int:
    return max((int((~record.objects.crowd).sum()) for record in records), default=0)


def raised_limits(config: Config, objects: int) -> dict[str, int]:
    """The limits that the config leaves to the default and that `objects` in one image would exceed."""
    raised = {}
    for key, factor in PER_OBJECT.items():
        section_name, name = key.split(".")
        section, needed = getattr(config, section_name), int(-(-objects * factor // 100) * 100)
        if name not in section.model_fields_set and needed > getattr(section, name):
            raised[key] = needed
    return raised


def with_limits_for(config: Config, records: Iterable[Record]) -> tuple[Config, str]:
    """The config with its limits raised, and a sentence on what changed or is too low, if anything."""
    objects = most_objects(records)
    changes = [f"{key}={value}" for key, value in raised_limits(config, objects).items()]
    config = override_config(config, changes)
    notes = [f"Raised the limits: {', '.join(changes)}."] if changes else []
    if objects > config.detection.max_detections:
        notes.append(
            f"detection.max_detections is set to {config.detection.max_detections}, so some must be missed."
        )
    return config, " ".join([f"One image holds {objects} objects.", *notes]) if notes else ""
