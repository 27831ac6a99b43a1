"""A dataset's classes, from the names in its labels and class lists."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from frcnn.config.data import DataSection
from frcnn.data.formats.entries import Annotations
from frcnn.data.formats.shapes import DONT_CARE
from frcnn.data.problems import Problem
from frcnn.utils.errors import did_you_mean


def spelling(name: str) -> str:
    """The same for one name typed in two ways. A lone letter keeps its case, as `a` is not `A`."""
    words = re.split(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", _composed(name))
    is_letter = sum(map(str.isalpha, words[-1])) == 1
    return " ".join([*map(str.casefold, words[:-1]), words[-1] if is_letter else words[-1].casefold()])


def rename_classes(group: Sequence[Annotations], config: DataSection, root: str) -> Iterator[Problem]:
    """Applies `data.rename` and `data.drop` in place. Yields a fatal problem for a name that is no class."""
    if not config.rename and not config.drop:
        return
    counts = _counts(group)
    names = {*counts, *(name for each in group for name in each.categories)}
    wanted: dict[str, str | None] = config.rename | dict.fromkeys(config.drop)
    new: dict[str, str | None] = {}
    apart = {key for each in group for own in each.class_lists for key in _spelt_twice(own)}
    for old, target in sorted(wanted.items(), key=lambda item: item[0] in names):  # so exact names win
        key = "data.drop" if target is None else "data.rename"
        meant = {name for name in names if spelling(name) == spelling(old)}
        meant = {old} if old in names and spelling(old) in apart else meant
        new |= {name: target for name in meant if name == old or name not in wanted}
        if not meant:
            choices = did_you_mean(old, names) or f" The classes are {', '.join(sorted(names))}."
            yield Problem(root, f"{key} names '{old}', which is no class", choices.strip(), fatal=True)
        elif target is None:
            cause = f"{sum(counts[name] for name in meant)} '{old}' objects are in data.drop"
            yield Problem(root, cause, "They count as background.")
    for each in group:
        for entry in each.entries:
            if entry.labels:
                entry.labels[:] = [
                    label._replace(name=name)
                    for label in entry.labels
                    if (name := new.get(label.name, label.name))
                ]
        declared, each.categories = each.categories, {}
        for old, category in declared.items():
            if name := new.get(old, old):
                each.categories.setdefault(name, category)
        each.ids = {category: new.get(old, old) or "" for category, old in each.ids.items()}
        each.class_lists = [{new.get(old, old) or "" for old in own} for own in each.class_lists]


def find_classes(
    used: Sequence[Annotations], unused: Sequence[Annotations], known: Sequence[str], root: str
) -> tuple[list[str], dict[str, int], list[Problem]]:
    """The classes, the index among them of each name as written, and notes on the names that were merged.

    They start with the `known` ones. Then come the declared ones in their order, and the rest by name.
    """
    counts, other_counts = (_counts(group) for group in (used, unused))
    declared, other_declared = (
        [name for each in group for name in each.categories] for group in (used, unused)
    )
    lists = [known, *(names for each in (*used, *unused) for names in each.class_lists)]
    apart = {key for names in lists for key in _spelt_twice(names)}

    def identity(name: str) -> str:
        return _composed(name) if spelling(name) in apart else spelling(name)

    ways: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys([*known, *declared, *counts, *other_declared, *other_counts]):
        ways[identity(name)].append(name)
    usual: dict[str, str] = {}
    problems = []
    for names in ways.values():
        best = min(names, key=lambda n: (n not in known, n != _composed(n), n not in declared, -counts[n], n))
        usual |= {name: name if name in known else best for name in names}
        if len(names) > 1:
            shown = map(ascii if len(set(map(_composed, names))) == 1 else repr, names)
            cause = f"{' and '.join(shown)} are one name"
            action = "They were merged. To keep them apart, list both in a classes.txt."
            problems.append(Problem(root, f"{cause}, read as '{best}'", action))

    order = [
        [usual[name] for name in names] for names in (known, declared, counts, other_declared, other_counts)
    ]
    classes = list(dict.fromkeys([*order[0], *order[1], *sorted(order[2]), *order[3], *sorted(order[4])]))
    index = {name: place for place, name in enumerate(classes)}
    return classes, {name: index[best] for name, best in usual.items()}, problems


def category_ids(count: int, indices: Mapping[str, int], group: Sequence[Annotations]) -> list[int]:
    """For each class, the id that a split declares. The rest are numbered on from the highest, or from 1."""
    ids: dict[int, int] = {}
    for each in group:
        for name, category in each.categories.items():
            if category not in ids.values():
                ids.setdefault(indices[name], category)
    highest = max([*ids.values(), *(category for each in group for category in each.ids)], default=0)
    undeclared = [label for label in range(count) if label not in ids]
    ids |= {label: number for number, label in enumerate(undeclared, start=highest + 1)}
    return [ids[label] for label in range(count)]


def other_ids(
    ids: Sequence[int], indices: Mapping[str, int], group: Sequence[Annotations]
) -> tuple[tuple[int, int], ...]:
    """The declared ids that are not among `ids`, each with its label, or -1 for a dropped class."""
    declared = {category: name for each in group for category, name in each.ids.items()}
    return tuple(
        (category, indices.get(name, -1)) for category, name in declared.items() if category not in ids
    )


def _counts(group: Sequence[Annotations]) -> Counter[str]:
    entries = (entry for each in group for entry in each.entries)
    return Counter(
        label.name for entry in entries for label in entry.labels or () if label.shape != DONT_CARE
    )


def _composed(name: str) -> str:
    """Unicode has two forms of `é`, and no reader can tell them apart."""
    return unicodedata.normalize("NFC", name)


def _spelt_twice(names: Collection[str]) -> list[str]:
    return [key for key, count in Counter(map(spelling, set(map(_composed, names)))).items() if count > 1]
