"""Follow every object through the stages, and write report.html: where each was lost."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_json, add_run, run_and_overrides
from frcnn.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for report.html (default: the run folder)")
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    api.explain(path, *overrides, out=args.out, json=args.json, progress=progress)
