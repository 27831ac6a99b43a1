"""Audit the anchors against a dataset, cluster its boxes, and fit better anchors."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn.cli.arguments import add_config, add_json, report_folder, write_json
from frcnn.config import load_config
from frcnn.errors import UserError
from frcnn.progress import Progress

log = logging.getLogger(__name__)
MAX_CLUSTERS = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("-k", "--clusters", type=int, default=9, metavar="K", help="for k-means (default: 9)")
    parser.add_argument(
        "--normalised", "--normalized", action="store_true", help="cluster fractions of the image"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the plots (default: runs/anchors/NAME)")
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    config = load_config(args.config, args.overrides)
    if not 1 <= args.clusters <= MAX_CLUSTERS:
        raise UserError(f"--clusters takes a number from 1 to {MAX_CLUSTERS}.")

    from frcnn.data.dataset import load_annotations
    from frcnn.reports.anchor_report import anchor_report

    dataset = load_annotations(config, progress)
    folder = report_folder(args.out, "anchors", config)
    figures, text = anchor_report(dataset, config, args.clusters, args.normalised, folder)
    write_json(args.json, figures)
    log.info("%s\n\nThe plots are in %s", text, folder)
