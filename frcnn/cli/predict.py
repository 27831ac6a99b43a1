"""Detect objects in images, folders or videos, and write drawings and detections.json."""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from pathlib import Path

from frcnn.cli.arguments import is_override
from frcnn.errors import UserError
from frcnn.progress import Progress
from frcnn.run_folder import RUNS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder or weights file")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="an image, a video, a folder of them, or a key=value setting",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/predict/")
    parser.add_argument(
        "--draw-from", type=float, default=0.5, metavar="SCORE", help="the lowest score drawn (default: 0.5)"
    )


def run(args: Namespace, progress: Progress) -> None:
    from frcnn.inference.opening import open_weights
    from frcnn.inference.predictor import Predictor
    from frcnn.reports.media import LOOKED_AT, plan_media
    from frcnn.reports.predictions import predict_media

    overrides = [word for word in args.inputs if is_override(word)]
    inputs = [Path(word).expanduser() for word in args.inputs if word not in overrides]
    if not inputs or args.run.suffix.lower() in LOOKED_AT:
        raise UserError("Name the run and then the images, as in: predict runs/NAME photo.jpg")
    if args.out and args.out.suffix.lower() in LOOKED_AT | {".json"} and not args.out.is_dir():
        raise UserError(f"--out takes a folder, not a file such as {args.out}.")
    if not 0 <= args.draw_from <= 1:
        raise UserError(f"--draw-from is a score from 0 to 1, such as 0.3, not {args.draw_from:g}.")
    out = args.out or RUNS / "predict" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    media = plan_media(inputs, out)
    predictor = Predictor(open_weights(args.run, overrides))
    if failed := predict_media(predictor, media, out, args.draw_from, progress):
        raise UserError(f"{failed} of the {len(media)} files could not be read. They are named above.")
