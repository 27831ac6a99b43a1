"""Write report.html: how good a run is, its errors, suspect labels, and tested advice on what to change."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_json, add_run, run_and_overrides
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--against", type=Path, metavar="OTHER_RUN", help="compare with this run")
    parser.add_argument(
        "--quick", action="store_true", help="try no other settings, and skip the training split"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for report.html (default: the run folder)")
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    api.explain(
        path,
        *overrides,
        against=args.against,
        quick=args.quick,
        out=args.out,
        json=args.json,
        progress=progress,
    )
