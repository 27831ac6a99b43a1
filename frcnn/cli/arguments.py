"""Arguments that several commands share."""

import json
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from frcnn.config import Config
from frcnn.errors import UserError
from frcnn.run_folder import RUNS


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML file, or a shipped config's name, such as voc")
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


def check_outputs(args: Namespace) -> None:
    """Before the work, not after it."""
    if (path := getattr(args, "json", None)) and path.is_dir():
        raise UserError(f"--json takes a file name, and {path} is a folder.")
    if getattr(args, "out", None) and args.out.is_file():
        raise UserError(f"--out takes a folder, and {args.out} is a file.")


def write_json(path: Path | None, content: Any) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n")


def report_folder(out: Path | None, command: str, config: Config) -> Path:
    """Where a command that reads only a dataset puts its pictures."""
    folder = out or RUNS / command / (config.data.root or Path()).resolve().name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="settings (docs/config.md)"
    )
