"""Sorting out what was drawn: shapes without an area, shapes without a class, and images without objects."""

from collections import Counter
from collections.abc import Iterator, Sequence

from frcnn.config.fields import Task
from frcnn.data.formats.entries import Annotations, ImageEntry
from frcnn.data.problems import Problem, counted

KINDS_WITH_AREA = ("box", "polygon", "ellipse", "rotated box", "mask", "cuboid")
IGNORED = "These regions are neither object nor background, in training and in scoring."
UNNAMED = "object"  # the class of a shape that has none


def keep_objects(found: Annotations, task: Task) -> None:
    """Remove the lines and points from a split, and give a class to shapes that have none. Report both."""
    counts: Counter[tuple[str, str, bool]] = Counter()  # by noun, action, and whether the problem is minor
    first: dict[tuple[str, str, bool], str] = {}
    for index, entry in enumerate(found.entries):
        if all(label.kind == "box" and label.name and not label.ignored for label in entry.labels or ()):
            continue
        labels = []
        for label in entry.labels or ():
            if label.kind not in KINDS_WITH_AREA:
                cause = f"the '{label.name}' {label.kind} encloses no area"
                found.problems.append(Problem(entry.source, cause, "It was left out."))
                continue
            labels.append(label._replace(name=label.name or UNNAMED))
            notes = []
            if label.kind != "box" and task == "boxes":
                notes.append((label.kind, "The detector learns the upright box around each.", True))
            if label.ignored:
                notes.append(("ignored region", IGNORED, True))
            if not label.name:
                action = f"Their class is called '{UNNAMED}'. To change that, set data.rename or data.drop."
                notes.append(("unnamed shape", action, False))
            for note in notes:
                counts[note] += 1
                first.setdefault(note, entry.source)
        found.entries[index] = entry._replace(labels=labels)
    for note, count in counts.items():
        noun, action, minor = note
        found.problems.append(
            Problem(first[note], f"the split of this file has {counted(count, noun)}", action, minor=minor)
        )


def skip_empty_images(found: Annotations) -> None:
    """Remove from a split the images whose labels list no object, and report each."""
    action = "It was left out, because data.on_empty is skip."
    found.problems += [
        Problem(str(each.image or each.source), "has no objects", action)
        for each in found.entries
        if _is_empty(each)
    ]
    found.entries = [entry for entry in found.entries if not _is_empty(entry)]


def mostly_empty(entries: Sequence[ImageEntry], split: str, root: str) -> Iterator[Problem]:
    """Yield a problem if at least half of a split's images list no object.

    Labelling tools export every frame of a video, even those that nobody has looked at.
    """
    count = sum(map(_is_empty, entries))
    if count and 2 * count >= len(entries):
        cause = f"{count} of the {len(entries)} images of '{split}' have no objects"
        action = (
            "They count as background. If they were never labelled, set data.on_empty=skip to leave them out."
        )
        yield Problem(root, cause, action)


def _is_empty(entry: ImageEntry) -> bool:
    # A YOLO label file without an image has no labels in its entry either, but is a missing image.
    return entry.labels == [] and not (entry.normalised and entry.image is None)
