"""Train a detector, score it, and write a run folder. Given a finished run, train its model for longer."""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.api.training import plan
from frcnn.cli.arguments import add_config, add_json
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.progress import Progress
from frcnn.utils.shell import command_line

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: a new one in runs/)"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="continue the run in --out (default: this config's newest run), or start one if there is none",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="do not train; show each automatic setting with its reason, and the time and memory to expect",
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    if args.json and not args.dry_run:
        raise UserError("--json works only with --dry-run. A training writes its scores to metrics.json.")
    if args.dry_run and args.resume:
        raise UserError("--dry-run plans a new run, so it cannot be used with --resume. Remove one of them.")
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
    """Return a message with the command that resumes the run, in the form in which the user started it."""
    words = [args.config, *args.overrides, "--out", folder, "--resume"]
    if "LOCAL_RANK" in os.environ:
        return f"To resume, run torchrun as before with:\n  {command_line([sys.argv[0], *words])}"
    installed = Path(sys.argv[0]).stem == "frcnn"
    program = ["frcnn", "train"] if installed else [sys.orig_argv[0], sys.argv[0]]
    return f"To resume, run:\n  {command_line([*program, *words])}"
