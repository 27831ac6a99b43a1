"""Write the whole detector as ONNX, and check it against PyTorch."""

import logging
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from frcnn.cli.arguments import add_run, run_and_overrides
from frcnn.errors import UserError
from frcnn.progress import Progress

log = logging.getLogger(__name__)
PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out", dest="file", type=Path, metavar="FILE", help="default: beside the weights, as .onnx"
    )


def run(args: Namespace, progress: Progress) -> None:
    if not all(map(find_spec, PACKAGES)):
        raise UserError(f"Export needs the 'export' extra. Install it with: pip install {' '.join(PACKAGES)}")
    if args.file and (args.file.is_dir() or (args.file.exists() and args.file.suffix != ".onnx")):
        raise UserError(f"--out takes a name such as model.onnx, and {args.file} is something else.")

    from frcnn.export.graph import export_onnx
    from frcnn.inference.opening import open_weights

    path, overrides = run_and_overrides(args)
    opened = open_weights(path, [*overrides, "device=cpu", "precision=fp32"])
    file = args.file or opened.weights.with_suffix(".onnx")
    log.info("Exporting, which takes about a minute.")
    agreement = export_onnx(opened, file, progress)
    log.info("%s\nThe model is %s", agreement, file)
