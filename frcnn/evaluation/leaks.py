"""What a score says of the images that the weights trained on."""

from collections.abc import Mapping
from typing import Any

from frcnn.data.records import Split


def leak_metrics(split: Split) -> dict[str, int | None]:
    """For `metrics.json`. `trained_on` is None where it is not known."""
    return {"trained_on": split.trained_on, "left_out": split.left_out}


def leak_note(metrics: Mapping[str, Any]) -> str:
    """Sentences to stand beside a score, or nothing when no image was trained on or left out."""
    trained_on, left_out = metrics.get("trained_on", 0), metrics.get("left_out", 0)
    notes = []
    if trained_on is None:
        notes.append("It is not known whether the model trained on these images.")
    elif trained_on:
        notes.append(
            f"This score is too high: the model trained on {trained_on} of these images, or on copies."
        )
    if left_out:
        notes.append(f"{left_out} more were left out, as the model trained on them or on copies.")
    return " ".join(notes)
