"""Write report.html, with a run's scores, its errors, labels that may be wrong, and tested advice."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_json, add_run, run_and_overrides
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--against", type=Path, metavar="OTHER_RUN", help="compare the run with another run")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="do not test other settings, and do not examine the training split",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for report.html (default: the run folder)"
    )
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
