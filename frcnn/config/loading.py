"""Loading the config of a command from a file, a shipped config's name, a dict or a dataset's path."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from frcnn.config.layers import Layer, as_tree, from_layers, parse_overrides
from frcnn.config.schema import Config, Tree
from frcnn.config.yaml_text import parse_yaml
from frcnn.utils.errors import UserError, did_you_mean

ConfigSource = str | PathLike[str] | Mapping[str, Any]

MAX_CONFIG_BYTES = 1 << 20


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Return the config of `source`, with `overrides` applied.

    Args:
        source: A config file, a shipped config's name, a dict of settings, or a dataset's path. A dataset's
            path stands for `custom.yaml` with that `data.root`.
        overrides: `key=value` strings. After a dataset's path, they may include the paths of more datasets.

    Example:
        >>> load_config("voc", ["train.epochs=3"]).train.epochs
        3
    """
    if wrong := [each for each in overrides if not isinstance(each, str | PathLike)]:
        raise UserError(f'A setting is a string such as "train.epochs=9", not a {type(wrong[0]).__name__}.')
    if isinstance(source, Mapping):
        name = "the config"
        layers = _with_bases(Layer(as_tree(source), True), name, Path(), ())
    elif not isinstance(source, str | PathLike):
        raise UserError(
            f"A config is a name, a path or a dict, not a {type(source).__name__}. "
            "To use several datasets, pass each path as an argument of its own."
        )
    else:
        typed = Path(source).expanduser()
        path = typed if _is_dataset(typed) else _or_shipped(typed, typed)
        name = str(path)
        if _is_dataset(path):
            more = [word for word in overrides if "=" not in str(word) and _is_dataset(Path(word))]
            layers = _dataset_layers([path, *map(Path, more)])
            overrides = [word for word in overrides if word not in more]
        else:
            layers = _read_layers(path, ())
    return from_layers([*layers, Layer(parse_overrides(overrides), True)], name)


def shipped_configs() -> dict[str, Path]:
    """Return the files of the configs that come with frcnn, by name."""
    # They are inside the package when it was installed from a wheel, and beside it in a checkout.
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _parse_tree(text: str | bytes, source: str) -> Tree:
    tree = parse_yaml(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source}: a config is made of 'key: value' lines, with a space after the colon")
    return as_tree(tree)


def _or_shipped(path: Path, typed: Path) -> Path:
    """Return `path` if it exists, or else the shipped config for a name like `voc` or `configs/voc.yaml`."""
    if path.is_file() or typed.parent not in (Path(), Path("configs")):
        return path
    return shipped_configs().get(typed.name.removesuffix(".yaml"), path)


def _is_dataset(path: Path) -> bool:
    """Return whether `path` is a folder, a zip, or the YAML file of a YOLO dataset."""
    if path.is_file() and path.suffix.lower() == ".zip":
        return True
    if path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
        return re.search(rb"(?m)^(\xef\xbb\xbf)?[\"']?names[\"']?\s*:", path.read_bytes()) is not None
    return path.is_dir()


def _dataset_layers(paths: Sequence[Path]) -> list[Layer]:
    """Return the layers of `custom.yaml`, followed by one that sets `data.root` to the datasets."""
    for path in paths:
        if (path / "config.yaml").is_file() and (path / "run.json").is_file():
            raise UserError(f"{path} is a run folder, not a dataset. Its config is {path / 'config.yaml'}.")
    roots = [path if path.is_dir() or path.suffix.lower() == ".zip" else path.parent for path in paths]
    data = {"root": roots if roots[1:] else roots[0]}
    return [*_read_layers(shipped_configs()["custom"], ()), Layer({"data": data}, True)]


def _read_layers(path: Path, children: tuple[Path, ...]) -> list[Layer]:
    """Return the layers of a config file, its bases first. `children` are the files that inherit from it."""
    if not path.is_file():
        if children:
            missing = f"The config file {path}, the base of {children[-1]}, does not exist."
        else:
            missing = f"The config file or dataset {path} does not exist."
        hint = did_you_mean(str(path), map(str, [*path.parent.glob("*.y*ml"), *path.parent.glob("*/")]))
        raise UserError(missing + (hint or f" The shipped configs are {', '.join(shipped_configs())}."))
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself through 'base'. Remove one of the 'base' lines.")
    if path.stat().st_size > MAX_CONFIG_BYTES or path.suffix.lower() in (".xml", ".csv", ".jsonl"):
        raise UserError(f"{path} is not a config. Give a file like configs/voc.yaml, or a dataset's folder.")
    tree, shipped = _parse_tree(path.read_bytes(), str(path)), shipped_configs().get(path.stem)
    if tree.keys() & {"names", "annotations"}:
        raise UserError(f"{path} describes a dataset, and is not a config. Give the dataset's folder.")
    is_shipped = shipped is not None and tree == _parse_tree(shipped.read_bytes(), str(shipped))
    return _with_bases(Layer(tree, not is_shipped), str(path), path.parent, (*children, path.resolve()))


def _with_bases(layer: Layer, source: str, folder: Path, children: tuple[Path, ...]) -> list[Layer]:
    """Return the layers that `layer` inherits through its `base` key, followed by `layer`."""
    base = layer.tree.pop("base", None)
    if base is None:
        return [layer]
    if not isinstance(base, str | Path):
        raise UserError(f"{source}: 'base' takes one file name.")
    typed = Path(str(base).replace("\\", "/")).expanduser()
    return [*_read_layers(_or_shipped(folder / typed, typed), children), layer]
