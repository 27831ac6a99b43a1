"""Detect objects in images and videos. Write drawings and detections.json, or pre-labels to correct."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import is_override
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder, a weights file or an exported .onnx file")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="an image, a video, a folder of them, or a key=value setting",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the results (default: a new one in runs/predict/)",
    )
    parser.add_argument(
        "--draw-from",
        type=float,
        metavar="SCORE",
        help="the lowest score to draw (default: the run's best threshold by F1)",
    )
    parser.add_argument(
        "--format", help="write pre-labels in this format: coco, yolo, voc, cvat, labelstudio or labelme"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="the lowest score of a pre-label (default: the run's best threshold by F1)",
    )


def run(args: Namespace, progress: Progress) -> None:
    overrides = [word for word in args.inputs if is_override(word)]
    inputs = [word for word in args.inputs if word not in overrides]
    api.predict(
        args.run,
        inputs,
        *overrides,
        out=args.out,
        draw_from=args.draw_from,
        format=args.format,
        threshold=args.threshold,
        progress=progress,
    )
