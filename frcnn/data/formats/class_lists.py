"""Files that list class names, one on each line, such as `classes.txt`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import combinations, pairwise

from frcnn.data.discovery.files import peek, read_lines
from frcnn.data.discovery.folder import Folder, fold, is_within, name, parent, suffix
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
    try:
        lines = read_lines(path)
    except BadFile as error:
        raise UserError(f"{path}: {error}") from error
    if len({second - first for (first, _), (second, _) in pairwise(lines)}) > 1:
        raise UserError(f"{path}: a blank line among the names may or may not be a class. Remove or name it.")
    return dict(enumerate(line for _, line in lines))


def class_list_file(classes: Sequence[str]) -> tuple[str, str]:
    return NAMES[0], "".join(f"{each}\n" for each in classes)


def declared_names(folder: Folder) -> list[Collection[str]]:
    """The names of each list, for a format whose labels spell out their class and so need no list."""
    lists: list[Collection[str]] = []
    for path in find_class_lists(folder):
        with suppress(BadFile):
            lists.append({line for _, line in read_lines(path)})
    return lists


def names_by_folder(
    folder: Folder, stated: dict[str, Names], used: dict[str, set[int]], found: Annotations
) -> dict[str, Names]:
    """What the class numbers that each folder's labels have `used` stand for. Declares those in `found`.

    The nearest list in or above a folder is its own, and must agree with any that the dataset has `stated`,
    though that may rename the classes of a list beside it.
    """
    lists = [path for path in find_class_lists(folder) if peek(path).strip()]
    every_number = set().union(*used.values())
    if not stated and not lists:
        cause = "has no data.yaml or classes.txt"
        found.problems.append(Problem(folder.root, cause, "The class numbers were used as names."))
        stated = {folder.root: {number: str(number) for number in sorted(every_number)}}
    chosen, declared = {}, dict(stated)
    for place, numbers in used.items():
        above = [path for path in lists if is_within(place, parent(path))]
        own = [path for path in above if parent(path) == max(map(parent, above), key=len)]
        candidates = stated | {path: read_class_list(path) for path in own or (() if stated else lists)}
        for (path, names), (other, others) in combinations(candidates.items(), 2):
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
                        f"The class lists disagree: {cause}. Correct or remove the list that the labels in "
                        f"{place} were not drawn with."
                    )
                found.problems.append(Problem(other, f"class {cause}", "The YAML file's name was used."))
        _, path = max((len(names), path) for path, names in (stated or candidates).items())
        chosen[place] = declared[path] = candidates[path]
    for path, names in declared.items():
        found.declare(path, names, every_number)
    return chosen
