"""Recognising a split in the name of a folder or a file. Its role is train, val, trainval or test."""

import re
from collections import defaultdict
from collections.abc import Iterable

ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    "trainval": "trainval",
}
# These words only say what kind of file is meant, and nothing of what the images show or where they are from.
GENERIC = re.compile(
    r"(image|img|picture|pic|photo|frame|label|annotation|anno?|instance|set|dataset|split|list|file|xml)s?"
    r"|data|coco|voc|yolo|json|txt|obj|gt|v"
)


def roles(names: Iterable[str]) -> dict[str, str | None]:
    """Return the role of each name, or None. The names are those of files or folders that lie side by side.

    `val2017` has the role "val". `field_test_may` has none, because it has other words too. Such words are
    allowed where a second name shows the pattern: `cats_train` beside `cats_test`, or `train_fixed` beside
    `val`.
    """
    parsed = {name: _parse(name) for name in names}
    by_rest: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for role, rest in parsed.values():
        by_rest[rest] |= {role} - {None}
    return {
        name: role
        if not rest or len(by_rest[rest]) > 1 or (role in ("train", "val") and by_rest[()] - {role})
        else None
        for name, (role, rest) in parsed.items()
    }


def role(name: str) -> str | None:
    """Return the role of a name that stands alone, or None."""
    return roles([name])[name]


def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the role of the last word that has one, and the other words that are not generic."""
    joined = re.sub(r"(?i)train[_-]?val(?![a-z])", "trainval", name)
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", joined)]
    last = next((word for word in reversed(words) if word in ROLES), "")
    if last:
        words.remove(last)
    return ROLES.get(last), tuple(word for word in words if not GENERIC.fullmatch(word))
