"""Train a detector, score it, and write a run folder. Given a run folder, train its weights on."""

import logging
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.api.training import plan
from frcnn.cli.arguments import add_config, add_json
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.progress import Progress

log = logging.getLogger(__name__)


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
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show what would be chosen and why, with the time and memory to expect, and write no run",
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    if args.json and not args.dry_run:
        raise UserError("--json goes with --dry-run. A run's scores are in its metrics.json.")
    if args.dry_run and args.resume:
        raise UserError("--dry-run plans a new run. Remove it or --resume.")
    log.info("Loading PyTorch and reading the data ...")
    if args.dry_run:
        plan(args.config, *args.overrides, json=args.json, progress=progress)
        return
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
