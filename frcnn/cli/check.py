"""Check a dataset: count its labels, list its problems, and draw some images with their boxes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_config, add_json
from frcnn.data.problems import counted
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for the drawing (default: runs/check/NAME)"
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    report = api.check(args.config, *args.overrides, out=args.out, json=args.json, progress=progress)
    if fatal := sum(problem["fatal"] for problem in report["problems"]):
        raise UserError(
            f"Training cannot start until you fix {counted(fatal, 'problem')}, listed first above."
        )
