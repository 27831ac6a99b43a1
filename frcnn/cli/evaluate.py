"""Score a trained model, or a file of detections from any detector."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_json, add_run, run_and_overrides
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, also=", or an exported .onnx file. With --detections, a config or a dataset")
    parser.add_argument(
        "--detections",
        type=Path,
        metavar="PATH",
        help="COCO results, or a VOC or DOTA result file or folder, to score",
    )
    parser.add_argument(
        "--category-ids",
        metavar="HOW",
        help="how the --detections JSON numbers the classes: dataset, plus1, minus1, from0 or from1",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for result files and pictures (default: RUN/eval/SPLIT)",
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    api.evaluate(
        path,
        *overrides,
        detections=args.detections,
        category_ids=args.category_ids,
        out=args.out,
        json=args.json,
        progress=progress,
    )
