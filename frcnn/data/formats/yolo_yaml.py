"""A YOLO dataset's `data.yaml`: its class names, and the paths that it and its list files give."""

import filecmp
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from frcnn.config.yaml_text import describe_yaml_error
from frcnn.data.discovery.files import peek, read_text
from frcnn.data.discovery.folder import Folder, fold, is_within, parent, stem
from frcnn.data.problems import BadFile, Problem
from frcnn.utils.errors import UserError

NAMES_KEY = re.compile(r"""(^|[{,])\W*names["']?\s*:""", re.MULTILINE)
ROBOFLOW_PATH = re.compile(r"\.\./(train|valid|test)/images/?")  # Roboflow means the folder beside the file
MAX_YAML_BYTES = 4 << 20


def dataset_yaml_files(folder: Folder) -> list[str]:
    """Return the outermost YAML files that give class names. Files called data.yaml are preferred."""
    paths = [path for path in folder.files(".yaml", ".yml") if NAMES_KEY.search(peek(path))]
    depth = min((path.count("/") for path in paths), default=0)
    top = [path for path in paths if path.count("/") == depth]
    return [path for path in top if fold(stem(path)) == "data"] or top


def read_yaml(folder: Folder) -> tuple[str, dict[str, Any]]:
    """Return the path and the content of the dataset's YAML file. Both are empty if there is none."""
    if not (chosen := dataset_yaml_files(folder)):
        return "", {}
    if len(chosen) > 1:
        raise UserError(
            f"{' and '.join(chosen)} each describe a YOLO dataset. Point data.root at one dataset, or name "
            "the right file data.yaml. To train on several, list their folders: data.root=[A,B]."
        )
    try:
        # The base loader keeps a class called `no` or `007` as text.
        content = yaml.load(read_text(chosen[0], MAX_YAML_BYTES), Loader=yaml.BaseLoader)
    except BadFile as error:
        raise UserError(f"{chosen[0]}: {error}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{chosen[0]}: {describe_yaml_error(error)}") from error
    return chosen[0], content if isinstance(content, dict) else {}


def yaml_names(path: str, content: dict[str, Any], problems: list[Problem]) -> dict[str, dict[int, str]]:
    """Return `{path: names}` with the name of each class number, or nothing if the file has no names."""
    if (names := content.get("names")) is None:
        return {}
    if isinstance(names, list):
        names = {str(index): class_name for index, class_name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(class_name, str) for key, class_name in names.items()
    ):
        raise UserError(f"{path}: 'names' must be a list of names, or a mapping from class numbers to names.")
    if content.get("nc", str(len(names))) != str(len(names)):
        cause = f"nc is {content['nc']}, but there are {len(names)} names"
        problems.append(Problem(path, cause, "The names are used, and nc is ignored."))
    return {path: {int(key): names[key].strip() or key for key in sorted(names, key=int)}}


def homes_of(path: str, content: dict[str, Any]) -> list[str]:
    """Return the folders that the YAML file's relative paths may start from, in the order to try them.

    These are the file's own folder and its `path` key. The key comes first only if it lies below the file.
    """
    home, written = parent(path), str(content.get("path", ""))
    stated = locate(path, [written], [home])[written]
    if stated is None:
        return [home]
    return [stated, home] if is_within(stated, home) else [home, stated]


def locate(path: str, entries: Sequence[str], homes: Sequence[str]) -> dict[str, str | None]:
    """Return where each of `entries`, the paths in the file `path`, is on this machine, or None.

    A path that does not exist as written may come from another machine, so its tail is looked for in `homes`.
    It is never matched with a folder that another entry already means.
    """
    found = {entry: as_written(path, entry, homes) for entry in entries}
    taken = {place: _parts(entry) for entry, place in found.items() if place}
    for entry in entries:
        parts = _parts(entry)
        tails = (_in_any_case(home, parts[start:]) for start in range(len(parts)) for home in homes)
        if not found[entry] and (place := next(filter(None, tails), None)):
            found[entry] = place if taken.setdefault(place, parts) == parts else None
    return found


def as_written(path: str, entry: str, homes: Sequence[str]) -> str | None:
    """Return what `entry`, a path in the file `path`, means as written, or None if that does not exist."""
    written = entry.strip().replace("\\", "/")
    forms = [written.removeprefix("../"), written] if ROBOFLOW_PATH.fullmatch(written) else [written]
    places = (Path(os.path.normpath(Path(home, form))) for form in forms for home in homes)
    place = next((each for each in places if os.path.exists(each)), None)  # noqa: PTH110 (never raises)
    if place and Path(written).is_absolute() and not is_within(place.as_posix(), parent(path)):
        place = next(_in_this_copy(Path(path), place), place)
    return place.as_posix() if place else None


def _in_this_copy(file: Path, place: Path) -> Iterator[Path]:
    """Yield the copy of `place` that lies beside `file`, if the dataset was copied from elsewhere.

    The YAML file of a copied dataset still has absolute paths, such as `place`, into the original dataset.
    The original is recognised by having a file that is identical to `file`.
    """
    for original in (place, *place.parents):
        here = file.parent / place.relative_to(original)
        if (
            (original / file.name).is_file()
            and filecmp.cmp(original / file.name, file, False)
            and here.exists()
        ):
            yield here


def _parts(written: str) -> list[str]:
    return [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def _in_any_case(home: str, parts: Sequence[str]) -> str | None:
    """Return the path `parts` below `home`, ignoring case as Windows does, or None if it does not exist."""
    place = Path(home)
    for part in parts:
        children = sorted(place.iterdir(), key=lambda child: child.name != part) if place.is_dir() else []
        if (match := next((child for child in children if fold(child.name) == fold(part)), None)) is None:
            return None
        place = match
    return place.as_posix()
