"""Arguments that several commands share."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_config(parser: ArgumentParser) -> None:
    """Add the argument that gives a config or a dataset, followed by any number of settings."""
    parser.add_argument(
        "config", type=Path, help="a dataset's path, a config file, or a shipped config's name, such as voc"
    )
    _add_overrides(parser)


def add_run(parser: ArgumentParser, also: str = "") -> None:
    """Add the optional argument that gives a run, followed by settings. `also` extends its help text."""
    parser.add_argument(
        "run", nargs="?", help=f"a run folder or weights file (default: the newest in runs/){also}"
    )
    _add_overrides(parser)


def add_json(parser: ArgumentParser) -> None:
    """Add the option `--json FILE`."""
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this JSON file")


def run_and_overrides(args: Namespace) -> tuple[Path | None, list[str]]:
    """Return the run and the settings. If the user gave no run, argparse took the first setting for it."""
    if args.run is None:
        return None, args.overrides
    if is_override(args.run):
        return None, [args.run, *args.overrides]
    return Path(args.run), args.overrides


def is_override(word: str) -> bool:
    """Return whether a word is a `key=value` setting, and not the path of an existing file."""
    return bool(re.match(r"\s*[\w.]+\s*=", word)) and not Path(word).exists()


def _add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="settings to change; docs/config.md lists them",
    )
