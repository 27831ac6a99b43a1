"""The files that describe a YOLO dataset: `data.yaml`, lists of names, and the paths written in them."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from frcnn.config.loading import describe_yaml_error
from frcnn.data.files import peek, read_lines, read_text
from frcnn.data.folder import Folder, fold, name, stem
from frcnn.data.problems import BadFile, Problem
from frcnn.errors import UserError

NAMES_KEY = re.compile(rb"""(^|[{,])\W*names["']?\s*:""", re.MULTILINE)
NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
MAX_YAML_BYTES = 4 << 20


def read_description(folder: Folder) -> tuple[str, dict[str, Any]]:
    """The dataset's YAML file and its content, both empty when there is none."""
    paths = [path for path in folder.files(".yaml", ".yml") if NAMES_KEY.search(peek(path))]
    if not paths:
        return "", {}
    top = [path for path in paths if path.count("/") == min(other.count("/") for other in paths)]
    chosen = [path for path in top if fold(stem(path)) == "data"] or top
    if len(chosen) > 1:
        raise UserError(
            f"{' and '.join(chosen)} each describe a YOLO dataset. Point data.root at one dataset, or name "
            "the right file data.yaml."
        )
    try:
        # The base loader keeps a class called `no` or `007` as text.
        description = yaml.load(read_text(chosen[0], MAX_YAML_BYTES), Loader=yaml.BaseLoader)
    except BadFile as error:
        raise UserError(f"{chosen[0]}: {error}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{chosen[0]}: {describe_yaml_error(error)}") from error
    return chosen[0], description if isinstance(description, dict) else {}


def class_names(
    folder: Folder, path: str, description: dict[str, Any]
) -> tuple[list[str] | None, list[Problem]]:
    if "names" in description:
        names = _described_names(path, description["names"])
        if description.get("nc", str(len(names))) != str(len(names)):
            cause = f"nc is {description['nc']}, but there are {len(names)} names"
            return names, [Problem(path, cause, "The names were used.")]
    else:
        files = [p for p in folder.files(".txt", ".names", ".labels") if fold(name(p)) in NAME_FILES]
        files += folder.files(".names")
        if not files:
            cause = "has no data.yaml or classes.txt"
            return None, [Problem(folder.root, cause, "The class numbers were used as names.")]
        lists = {file: _listed_names(file) for file in files}
        path, names = max(lists.items(), key=lambda item: len(item[1]))
        for other, other_names in lists.items():
            if other_names != names[: len(other_names)]:
                raise UserError(f"{path} and {other} number the classes differently. Keep one order.")
    if len(set(names)) < len(names):
        twice = next(class_name for class_name in names if names.count(class_name) > 1)
        return names, [Problem(path, f"the class '{twice}' has two numbers", "They were merged.")]
    return names, []


def _listed_names(path: str) -> list[str]:
    try:
        lines = read_lines(path)
    except BadFile as error:
        raise UserError(f"{path}: {error}") from error
    if len({second - first for (first, _), (second, _) in pairwise(lines)}) > 1:
        raise UserError(f"{path}: a blank line among the names may or may not be a class. Remove or name it.")
    return [line for _, line in lines]


def _described_names(path: str, names: Any) -> list[str]:
    if isinstance(names, dict) and set(names) == {str(index) for index in range(len(names))}:
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(class_name, str) for class_name in names):
        raise UserError(f"{path}: 'names' must be a list of names, or a mapping from 0, 1, 2 and so on.")
    return [class_name.strip() for class_name in names]


def find_written(written: str, homes: Sequence[str]) -> str | None:
    """Where a written path is today. It may come from another machine or an older copy of the dataset.

    So a path that leaves `homes` is taken as written only when no tail of it lies within them.
    """
    written = written.strip().replace("\\", "/")
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = [parts[i:] for i in range(len(parts))] or [[]]
    places = [Path(home, *tail) for tail in tails for home in homes] + [Path(home, written) for home in homes]
    found = next((place for place in places if place.exists()), None)
    found = found or next(
        filter(None, (_in_any_case(Path(home), tail) for tail in tails for home in homes)), None
    )
    return None if found is None else Path(os.path.normpath(found)).as_posix()


def _in_any_case(folder: Path, parts: Sequence[str]) -> Path | None:
    """As Windows would find a folder."""
    for part in parts:
        subfolders = (
            child for child in folder.iterdir() if fold(child.name) == fold(part) and child.is_dir()
        )
        if "." in part or (match := next(subfolders, None)) is None:
            return None
        folder = match
    return folder
