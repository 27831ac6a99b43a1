"""Finding a dataset's classes from the names in its labels and class lists."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from frcnn.config.data import DataSection
from frcnn.data.formats.entries import Annotations, Label
from frcnn.data.labels.drawn import IGNORED
from frcnn.data.problems import Problem, counted
from frcnn.utils.errors import did_you_mean


def spelling(name: str) -> str:
    """Return a form of a class name that ignores case and separators, so `Stop_sign` equals `stop sign`.

    A single letter at the end keeps its case, because `a` and `A` can be different classes.
    """
    words = re.split(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])", _composed(name))
    is_letter = sum(map(str.isalpha, words[-1])) == 1
    return " ".join([*map(str.casefold, words[:-1]), words[-1] if is_letter else words[-1].casefold()])


def apply_class_settings(group: Sequence[Annotations], config: DataSection, root: str) -> list[Problem]:
    """Apply `data.rename`, `data.drop` and `data.ignore` to the splits, and return the problems.

    A name in these settings that is not a class is a fatal problem.
    """
    settings = {
        **dict.fromkeys(config.rename, "data.rename"),
        **dict.fromkeys(config.drop, "data.drop"),
        **dict.fromkeys(config.ignore, "data.ignore"),
    }
    if not settings:
        return []
    counts = Counter(label.name for each in group for entry in each.entries for label in entry.labels or ())
    names = {*counts, *(name for each in group for name in each.categories)}
    apart = {key for each in group for own in each.class_lists for key in _spelt_twice(own)}
    new_names: dict[str, str] = {}  # empty for a class that is dropped or ignored
    ignored: set[str] = set()
    problems = []
    for written, key in settings.items():
        meant = {name for name in names if spelling(name) == spelling(written)}
        if not meant:
            choices = did_you_mean(written, names) or f" The classes are {', '.join(sorted(names))}."
            problems.append(
                Problem(root, f"{key} has '{written}', which is not a class", choices.strip(), fatal=True)
            )
            continue
        # Another spelling follows this setting, unless it is a class of its own or has a setting of its own.
        is_exact = written in names and spelling(written) in apart
        meant = {name for name in meant if name == written or not (is_exact or name in settings)}
        new_names |= dict.fromkeys(meant, config.rename[written] if key == "data.rename" else "")
        ignored |= meant if key == "data.ignore" else set()
        if key != "data.rename":
            cause = f"{key} has '{written}', with {counted(sum(counts[name] for name in meant), 'box')}"
            action = "They count as background." if key == "data.drop" else IGNORED
            problems.append(Problem(root, cause, action))
    for each in group:
        _rename(each, new_names, ignored)
    return problems


def _rename(found: Annotations, new_names: Mapping[str, str], ignored: Collection[str]) -> None:
    """Give the labels their new names. An empty name removes a label, unless its class is `ignored`."""

    def new(name: str) -> str:
        return new_names.get(name, name)

    def renamed(labels: list[Label]) -> list[Label]:
        return [
            label._replace(ignored=True) if label.name in ignored else label._replace(name=new(label.name))
            for label in labels
            if label.name in ignored or new(label.name)
        ]

    # Splits can share an entry, so its list of labels is replaced and never changed in place.
    found.entries = [entry._replace(labels=entry.labels and renamed(entry.labels)) for entry in found.entries]
    declared, found.categories = found.categories, {}
    for name, category in declared.items():
        if new(name):
            found.categories.setdefault(new(name), category)
    found.ids = {category: new(name) for category, name in found.ids.items()}
    found.class_lists = [set(map(new, own)) for own in found.class_lists]


def find_classes(
    used: Sequence[Annotations], unused: Sequence[Annotations], known: Sequence[str], root: str
) -> tuple[list[str], dict[str, int], list[Problem]]:
    """Return the classes, the class index of each name as written, and a problem for each merge of names.

    The `known` classes come first. The declared classes follow in their own order, and the rest
    alphabetically. Classes that only the `unused` splits have come last.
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
            cause = f"{' and '.join(shown)} look like one name, so they were merged as '{best}'"
            action = "To keep them apart, list both in a classes.txt."
            problems.append(Problem(root, cause, action))

    order = [
        [usual[name] for name in names] for names in (known, declared, counts, other_declared, other_counts)
    ]
    classes = list(dict.fromkeys([*order[0], *order[1], *sorted(order[2]), *order[3], *sorted(order[4])]))
    index = {name: place for place, name in enumerate(classes)}
    return classes, {name: index[best] for name, best in usual.items()}, problems


def category_ids(count: int, indices: Mapping[str, int], group: Sequence[Annotations]) -> list[int]:
    """Return the id that a split declares for each of `count` classes. Others get the next free ids."""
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
    """Return each declared id that is not in `ids`, with its class index, or -1 if the class was removed."""
    declared = {category: name for each in group for category, name in each.ids.items()}
    return tuple(
        (category, indices.get(name, -1)) for category, name in declared.items() if category not in ids
    )


def _counts(group: Sequence[Annotations]) -> Counter[str]:
    entries = (entry for each in group for entry in each.entries)
    return Counter(label.name for entry in entries for label in entry.labels or () if not label.ignored)


def _composed(name: str) -> str:
    """Return the name in composed form. Unicode has two forms of `é`, which look the same."""
    return unicodedata.normalize("NFC", name)


def _spelt_twice(names: Collection[str]) -> list[str]:
    """Return the `spelling` of each name that `names` has in more than one form."""
    return [key for key, count in Counter(map(spelling, set(map(_composed, names)))).items() if count > 1]
