"""Detect, count and track objects in images, videos and streams, or write pre-labels to correct."""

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
        help="an image, a video, a folder of them, a camera's number, a stream's URL, or a key=value setting",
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
        help="the lowest score to draw and count (default: the run's best threshold by F1)",
    )
    parser.add_argument("--no-captions", action="store_true", help="draw no class names and scores")
    parser.add_argument(
        "--track", action="store_true", help="give each object in a video an id, and count the tracks"
    )
    parser.add_argument(
        "--stride", type=int, default=1, metavar="N", help="use only every Nth frame of a video"
    )
    parser.add_argument(
        "--reconnect",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to try to reopen a broken camera or stream; inf means no limit (default: 60)",
    )
    parser.add_argument(
        "--format",
        help="write pre-labels in this format: coco, yolo, voc, dota, cvat, labelstudio or labelme",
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
        captions=not args.no_captions,
        track=args.track,
        stride=args.stride,
        reconnect=args.reconnect,
        format=args.format,
        threshold=args.threshold,
        progress=progress,
    )
