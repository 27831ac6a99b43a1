"""Arguments that several commands share."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, help="a dataset's path, a YAML file, or a shipped config's name, such as voc"
    )
    _add_overrides(parser)


def add_run(parser: ArgumentParser, also: str = "") -> None:
    parser.add_argument(
        "run", nargs="?", help=f"a run folder or weights file (default: the newest in runs/){also}"
    )
    _add_overrides(parser)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")


def run_and_overrides(args: Namespace) -> tuple[Path | None, list[str]]:
    """The run may be left out, and then the first word is an override."""
    if args.run is None:
        return None, args.overrides
    if is_override(args.run):
        return None, [args.run, *args.overrides]
    return Path(args.run), args.overrides


def is_override(word: str) -> bool:
    return bool(re.match(r"\s*[\w.]+\s*=", word)) and not Path(word).exists()


def _add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="settings (docs/config.md)"
    )
