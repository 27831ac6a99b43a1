"""Measure how well the anchors match a dataset's boxes, and fit better anchors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_config, add_json
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "-k",
        "--clusters",
        type=int,
        default=9,
        metavar="K",
        help="the number of k-means clusters (default: 9)",
    )
    parser.add_argument(
        "--normalised",
        "--normalized",
        action="store_true",
        help="cluster the boxes as fractions of their image's size",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the folder for the plots (default: runs/anchors/NAME)"
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    api.anchors(
        args.config,
        *args.overrides,
        clusters=args.clusters,
        normalised=args.normalised,
        out=args.out,
        json=args.json,
        progress=progress,
    )
