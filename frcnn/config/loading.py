"""From YAML files and `key=value` overrides to a `Config`, and back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from frcnn.config.anchors import SHAPE_KEYS
from frcnn.config.presets import presets
from frcnn.config.schema import Config, Tree
from frcnn.utils.errors import UserError, did_you_mean

ConfigSource = str | PathLike[str] | Mapping[str, Any]

NULL = re.compile(r"^(?:~|null|Null|NULL|none|None|)$")
MAX_CONFIG_BYTES = 1 << 20
# Keys that answer the same question. Setting one cancels an inherited other.
RIVALS = (set(SHAPE_KEYS), {"epochs", "steps"})


class Layer(NamedTuple):
    """The settings of one file, or of the command line."""

    tree: Tree
    stated: bool  # by the user, and not by a shipped config


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """`source` is a config file, a shipped config's name, a dict of settings, or a dataset's path.

    After a dataset's path, `overrides` may name more datasets.
    """
    if wrong := [each for each in overrides if not isinstance(each, str | PathLike)]:
        raise UserError(f'A setting is a string such as "train.epochs=9", not a {type(wrong[0]).__name__}.')
    if isinstance(source, Mapping):
        name = "the config"
        layers = _with_bases(Layer(_as_tree(source), True), name, Path(), ())
    elif not isinstance(source, str | PathLike):
        raise UserError(
            f"A config is a name, a path or a dict, not a {type(source).__name__}. "
            "Give several datasets one after another."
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
    return from_layers([*layers, Layer(_parse_overrides(overrides), True)], name)


def parse_config(text: str, source: str) -> Config:
    return from_layers([Layer(_parse_tree(text, source), True)], source)


def override_config(config: Config, overrides: Sequence[str], stated: bool = True) -> Config:
    """Return `config` with the `key=value` strings that a user typed."""
    return from_layers([*layers_of(config), Layer(_parse_overrides(overrides), stated)], "the command line")


def with_settings(config: Config, settings: Mapping[str, Any], stated: bool = False) -> Config:
    """Return `config` with new values, given by dotted key, as in `{"train.batch_size": 2}`.

    The values count as frcnn's own choices. With `stated`, they count as set by the user, so that the
    automatic settings leave them alone.
    """
    return from_layers([*layers_of(config), Layer(_as_tree(settings), stated)], "this run")


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Return values by dotted key as `key=value` strings, to show to a user who may type them."""
    return [
        f"{key}={value if isinstance(value, str | Path) else json.dumps(value, separators=(',', ':'))}"
        for key, value in settings.items()
    ]


def layers_of(config: Config) -> list[Layer]:
    return [Layer(config.model_dump(mode="json", exclude_unset=True), False), Layer(config.stated(), True)]


def from_layers(layers: Sequence[Layer], source: str) -> Config:
    """Later layers win."""
    tree: Tree = {}
    unstated: set[str] = set()
    for layer in layers:
        tree, keys = _merge(tree, layer.tree), flatten(layer.tree).keys()
        unstated = unstated - keys if layer.stated else unstated | keys
    config = _validate(tree, source)
    config._unstated = frozenset(unstated)
    return config


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def dump_config(config: Config) -> str:
    """Every key with its value, so that later changes to the defaults cannot change a run."""
    return yaml.dump(
        config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110
    )


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so `007` and `no` can be names."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice; merge the two", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_Loader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", NULL, None)
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, Loader=_Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{source}: {describe_yaml_error(error)}") from error


def describe_yaml_error(error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "this is not UTF-8 text; save it as UTF-8"
    problem = f"line {error.problem_mark.line + 1}: {error.problem}"
    if "\\t" in problem:
        return f"{problem}. YAML takes spaces, not tabs"
    if "escape" in problem:
        return f"{problem}. Write a Windows path without double quotes"
    return problem


def _parse_tree(text: str | bytes, source: str) -> Tree:
    tree = _parse_yaml(text, source) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{source}: a config is made of 'key: value' lines, with a space after the colon")
    return _as_tree(tree)


def _as_tree(settings: Mapping[str, Any]) -> Tree:
    nested: Tree = {}
    for key, value in settings.items():
        section = dict(value) if isinstance(value, Mapping) else value
        nested = _merge(nested, _nest(str(key), section), cancel_rivals=False)
    return _fixing_anchors(nested)


def shipped_configs() -> dict[str, Path]:
    """They are inside the package when it was installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _or_shipped(path: Path, typed: Path) -> Path:
    """Where there is no such file, `voc`, `voc.yaml` and `configs/voc.yaml` all mean the shipped one."""
    if path.is_file() or typed.parent not in (Path(), Path("configs")):
        return path
    return shipped_configs().get(typed.name.removesuffix(".yaml"), path)


def _is_dataset(path: Path) -> bool:
    """A folder, a zip, or the YAML file of a YOLO dataset."""
    if path.is_file() and path.suffix.lower() == ".zip":
        return True
    if path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
        return re.search(rb"(?m)^(\xef\xbb\xbf)?[\"']?names[\"']?\s*:", path.read_bytes()) is not None
    return path.is_dir()


def _dataset_layers(paths: Sequence[Path]) -> list[Layer]:
    for path in paths:
        if (path / "config.yaml").is_file() and (path / "run.json").is_file():
            raise UserError(f"{path} is a run folder, not a dataset. Its config is {path / 'config.yaml'}.")
    roots = [path if path.is_dir() or path.suffix.lower() == ".zip" else path.parent for path in paths]
    data = {"root": roots if roots[1:] else roots[0]}
    return [*_read_layers(shipped_configs()["custom"], ()), Layer({"data": data}, True)]


def _read_layers(path: Path, heirs: tuple[Path, ...]) -> list[Layer]:
    """The file's bases, and then the file."""
    if not path.is_file():
        if heirs:
            missing = f"The config file {path}, the base of {heirs[-1]}, does not exist."
        else:
            missing = f"The config file or dataset {path} does not exist."
        hint = did_you_mean(str(path), map(str, [*path.parent.glob("*.y*ml"), *path.parent.glob("*/")]))
        raise UserError(missing + (hint or f" The shipped configs are {', '.join(shipped_configs())}."))
    if path.resolve() in heirs:
        raise UserError(f"{path} inherits from itself through 'base'. Remove one of the 'base' lines.")
    if path.stat().st_size > MAX_CONFIG_BYTES or path.suffix.lower() in (".xml", ".csv", ".jsonl"):
        raise UserError(f"{path} is no config. Give a file like configs/voc.yaml, or a dataset's folder.")
    content, shipped = path.read_bytes(), shipped_configs().get(path.stem)
    layer = Layer(_parse_tree(content, str(path)), stated=not shipped or shipped.read_bytes() != content)
    if layer.tree.keys() & {"names", "annotations"}:
        raise UserError(f"{path} describes a dataset, and is not a config. Give the dataset's folder.")
    return _with_bases(layer, str(path), path.parent, (*heirs, path.resolve()))


def _with_bases(layer: Layer, source: str, folder: Path, heirs: tuple[Path, ...]) -> list[Layer]:
    base = layer.tree.pop("base", None)
    if base is None:
        return [layer]
    if not isinstance(base, str | Path):
        raise UserError(f"{source}: 'base' takes one file name.")
    typed = Path(str(base).replace("\\", "/")).expanduser()
    return [*_read_layers(_or_shipped(folder / typed, typed), heirs), layer]


def _parse_overrides(overrides: Sequence[str]) -> Tree:
    typed: Tree = {}
    for override in map(str, overrides):
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            hint = (
                " A dataset is data.root=PATH, and a run to resume --out PATH."
                if Path(key[:255]).is_dir()
                else ""
            )
            raise UserError(f"'{override}' is not key=value, such as train.epochs=9 (with no spaces).{hint}")
        is_yaml = text.startswith(("[", "{")) or NULL.match(text)
        value = _parse_yaml(text, override) if is_yaml else text
        typed = _merge(typed, _nest(key, value), cancel_rivals=False)
    return _fixing_anchors(typed)


def _nest(dotted_key: str, value: Any) -> Tree:
    key, dot, rest = dotted_key.partition(".")
    if dotted_key == "anchors" and isinstance(value, str):
        return {key: _named_anchors(value)}
    return {key: _nest(rest, value) if dot else value}


def _named_anchors(name: str) -> Tree:
    if name.lower() == "auto":
        return {"auto": True}
    known = presets()
    if name.lower() not in known:
        choices = ["auto", *known]
        raise UserError(f"anchors: '{name}' is not one of {', '.join(choices)}.{did_you_mean(name, choices)}")
    return known[name.lower()].model_dump(mode="json")


def _fixing_anchors(tree: Tree) -> Tree:
    """Shapes that are spelt out are meant as they stand, even over an inherited `auto`."""
    anchors = tree.get("anchors")
    if isinstance(anchors, dict) and anchors.keys() - {"strides"}:
        return tree | {"anchors": {"auto": False} | anchors}
    return tree


def _merge(base: Tree, changes: Tree, cancel_rivals: bool = True) -> Tree:
    merged = dict(base)
    for rivals in RIVALS if cancel_rivals else ():
        if any(changes.get(key) is not None for key in rivals):
            merged = {key: value for key, value in merged.items() if key not in rivals}
    for key, value in changes.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            merged[key] = _merge(merged[key], value or {}, cancel_rivals)
        else:
            merged[key] = value
    return merged


def _validate(tree: Tree, source: str) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "too_short"] or error.errors()
        lines = "".join(f"\n  {_describe(fault)}" for fault in faults)
        raise UserError(f"Bad settings for {source}:{lines}") from error


def _describe(fault: ErrorDetails) -> str:
    path = ".".join(str(part) for part in fault["loc"] if isinstance(part, str))
    if fault["type"] == "extra_forbidden":
        return f"{path}: unknown key.{_suggest(path)}"
    if fault["type"] == "value_error":
        return f"{path}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "model_type":
        keys = [key for key in config_keys() if key.startswith(f"{path}.")]
        return f"{path}: this is a section, with keys such as {keys[0]}, but got {fault['input']!r}"
    return f"{path}: {fault['msg']}, but got {fault['input']!r}"


def _suggest(path: str) -> str:
    section, _, name = path.rpartition(".")
    if name in ("num_classes", "classes", "nc"):
        return " The classes come from the data; remove it."
    keys = list(config_keys())
    elsewhere = [key for key in keys if key.rpartition(".")[2] == name]
    if elsewhere:
        return f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    return did_you_mean(path, siblings) or f" The keys here are {', '.join(siblings)}."


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """The dotted path of every section and key."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from config_keys(type(field.default), f"{prefix}{name}.")
