"""Files that list class names, one on each line, such as `classes.txt`."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import combinations, pairwise

from frcnn.data.discovery.files import peek, read_json, read_lines
from frcnn.data.discovery.folder import Folder, ancestors, fold, name, parent, suffix
from frcnn.data.formats.entries import Annotations
from frcnn.data.labels.class_names import spelling
from frcnn.data.problems import BadFile, Problem
from frcnn.utils.errors import UserError

NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
Names = dict[int, str]


def is_class_list(path: str) -> bool:
    return fold(name(path)) in NAMES or suffix(path) == ".names"


def find_class_lists(folder: Folder) -> list[str]:
    return list(filter(is_class_list, folder.files(".txt", ".names", ".labels")))


def read_class_list(path: str) -> Names:
    """Return the name of each class number in a class list."""
    try:
        lines = read_lines(path)
    except BadFile as error:
        raise UserError(f"{path}: {error}") from error
    if len({second - first for (first, _), (second, _) in pairwise(lines)}) > 1:
        raise UserError(f"{path}: a blank line among the names may or may not be a class. Remove or name it.")
    return dict(enumerate(line for _, line in lines))


def declared_names(folder: Folder) -> list[Collection[str]]:
    """Return the names in each class list. Two spellings that a list has side by side are never merged."""
    lists: list[Collection[str]] = []
    for path in find_class_lists(folder):
        with suppress(BadFile):
            lists.append({line for _, line in read_lines(path)})
    return lists


def names_by_folder(
    folder: Folder, stated: dict[str, Names], used: dict[str, set[int]], found: Annotations
) -> dict[str, Names]:
    """Return the names of the class numbers in each folder of YOLO labels, and declare them in `found`.

    Args:
        folder: The dataset.
        stated: The names in the dataset's YAML file, by that file's path, if it has any.
        used: The class numbers that the labels in each folder use.
        found: The split that is being read.

    A folder follows the nearest class list in or above it. That list must agree with the YAML file.
    """
    lists: dict[str, list[str]] = defaultdict(list)  # by folder
    for path in find_class_lists(folder):
        lists[parent(path)] += [path] if peek(path).strip() else []
    studio_names = _label_studio_names(folder, lists)
    every_list = [path for own in lists.values() for path in own]
    every_number = set().union(*used.values())
    if not stated and not every_list:
        cause = "has no data.yaml or classes.txt"
        found.problems.append(Problem(folder.root, cause, "The class numbers are used as names."))
        stated = {folder.root: {number: str(number) for number in sorted(every_number)}}
    chosen, declared = {}, dict(stated)
    for place, numbers in used.items():
        nearest = next(filter(None, map(lists.get, ancestors(f"{place}/"))), () if stated else every_list)
        candidates = stated | {path: studio_names.get(path) or read_class_list(path) for path in nearest}
        found.problems += _disagreements(candidates, stated, numbers, place)
        _, path = max((len(names), path) for path, names in (stated or candidates).items())
        chosen[place] = declared[path] = candidates[path]
    for path, names in declared.items():
        found.declare(path, names, every_number)
    return chosen


def _label_studio_names(folder: Folder, lists: dict[str, list[str]]) -> dict[str, Names]:
    """Return the classes of each `notes.json` of Label Studio that changes the numbering, by its path.

    The labels use the ids in that file. Label Studio writes the same names to `classes.txt` without their
    ids, so `notes.json` is added to `lists`, and replaces an unedited `classes.txt` there.
    """
    found = {}
    for path in folder.files(".json"):
        if name(path) != "notes.json":
            continue
        try:
            names = {int(row["id"]): str(row["name"]).strip() for row in read_json(path)["categories"]}
        except BadFile as error:
            if '"categories"' in peek(path):
                raise UserError(f"{path}, which gives the class numbers: {error}") from error
            continue
        except (KeyError, TypeError, ValueError):  # an unrelated file of the same name
            continue
        beside, order = lists[parent(path)], list(names.values())
        listed = {other: list(read_class_list(other).values()) for other in beside}
        is_renumbered = list(names) != list(range(len(names)))
        is_reordered = any(own != order and sorted(own) == sorted(order) for own in listed.values())
        if is_renumbered or is_reordered:
            beside[:] = [*(other for other in beside if listed[other] != order), path]
            found[path] = dict(sorted(names.items()))
    return found


def _disagreements(
    lists: dict[str, Names], stated: Collection[str], numbers: set[int], place: str
) -> Iterator[Problem]:
    """Raise if two lists give different names for one of `numbers`, which the labels in `place` use.

    The exception is a YAML file, one of `stated`, that renames a class of a list beside it. That is reported.
    """
    for (path, names), (other, others) in combinations(lists.items(), 2):
        for number in sorted(numbers & names.keys() & others.keys()):
            spelt, other_spelt = spelling(names[number]), spelling(others[number])
            if spelt == other_spelt:
                continue
            cause = f"{number} is '{names[number]}' in {path}, but '{others[number]}' in {other}"
            reordered = spelt in map(spelling, others.values()) or other_spelt in map(
                spelling, names.values()
            )
            if reordered or path not in stated or parent(path) != parent(other):
                raise UserError(
                    f"The class lists disagree: {cause}. Keep the list that the labels in {place} were drawn "
                    "with, and correct or remove the other."
                )
            yield Problem(other, f"class {cause}", "The name in the YAML file is used.")
