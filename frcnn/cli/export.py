"""Write the whole detector as ONNX, and check it against PyTorch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_run, run_and_overrides
from frcnn.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: beside the weights, as .onnx")


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    api.export(path, *overrides, out=args.out, progress=progress)
