"""Train a detector, score it, and write a run folder."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn.cli.arguments import add_config
from frcnn.config import load_config
from frcnn.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: a new one in runs/)"
    )


def run(args: Namespace, progress: Progress) -> None:
    config = load_config(args.config, args.overrides)

    from frcnn.training.loop import train

    train(config, args.out, args.config.stem, progress)
