"""Train a detector, score it, and write a run folder."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_config
from frcnn.errors import RunStopped
from frcnn.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: a new one in runs/)"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on with the run in --out (default: this config's newest), or start it if there is none",
    )


def run(args: Namespace, progress: Progress) -> None:
    try:
        api.train(args.config, *args.overrides, out=args.out, resume=args.resume, progress=progress)
    except RunStopped as stop:
        message = f"{stop}\n{_how_to_resume(args, stop.folder)}"
        raise RunStopped(message, stop.folder, stop.status) from stop


def _how_to_resume(args: Namespace, folder: Path) -> str:
    words = shlex.join([str(args.config), *args.overrides, "--out", str(folder), "--resume"])
    if "LOCAL_RANK" in os.environ:
        return f"To resume, run torchrun as before with:\n  {shlex.quote(sys.argv[0])} {words}"
    installed = Path(sys.argv[0]).stem == "frcnn"
    program = ["frcnn", "train"] if installed else [sys.orig_argv[0], sys.argv[0]]
    return f"To resume, run:\n  {shlex.join(program)} {words}"
