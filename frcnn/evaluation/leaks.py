"""The sentences that say how the scored images relate to the images that the model trained on."""

from collections.abc import Mapping
from typing import Any

from frcnn.data.problems import counted
from frcnn.evaluation.metrics import ap_name, leading


def leak_note(metrics: Mapping[str, Any]) -> str:
    """Return the sentences to show beside a score, or "" if no copy or look-alike was found.

    The note never says that nothing leaked, because the search can miss altered copies and distant frames.
    """
    name, metrics = ap_name(metrics), leading(metrics)
    trained_on, left_out = metrics.get("trained_on", 0), metrics.get("left_out", 0)
    similar, notes = metrics.get("similar_to_training") or 0, []
    if trained_on is None:
        notes.append("It is not known whether the model trained on these images.")
    elif trained_on:
        notes.append(
            f"This score is optimistic: the model trained on {trained_on} of these images or on copies of "
            "them, or was selected on them."
        )
    if left_out:
        were, them = ("was", "it") if left_out == 1 else ("were", "them")
        notes.append(f"{counted(left_out, 'other image')} {were} not scored, as the model trained on {them}.")
    if similar > (trained_on or 0):
        notes.append(
            f"{similar} of the {metrics['images']} scored images look{'s' * (similar == 1)} like a training "
            "image, as frames of one video or shots from one fixed camera do."
        )
        if metrics["ap_without_similar"] is None:
            notes.append("The score may be lower on other scenes.")
        else:
            ap, ap50 = metrics["ap_without_similar"], metrics["ap50_without_similar"]
            notes.append(f"On the other images, {name} is {ap:.3f} and {name}50 is {ap50:.3f}.")
    return " ".join(notes)
