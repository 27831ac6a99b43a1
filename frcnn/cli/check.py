"""Audit a dataset: counts, problems, shared images and a contact sheet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_config, add_json
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the contact sheet (default: runs/check/NAME)"
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    report = api.check(args.config, *args.overrides, out=args.out, json=args.json, progress=progress)
    if fatal := sum(problem["fatal"] for problem in report["problems"]):
        raise UserError(f"{fatal} of these problems must be settled before training. They are listed first.")
