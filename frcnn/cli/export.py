"""Write the whole detector as ONNX, and check it against PyTorch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_run, run_and_overrides
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: beside the weights, as .onnx")
    parser.add_argument(
        "--batched", action="store_true", help="take any number of images of one size at once"
    )
    parser.add_argument("--size", metavar="WxH", help="take this image size alone, as TensorRT prefers")
    parser.add_argument("--precision", help="fp32 (the default), fp16 or int8")


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    api.export(
        path,
        *overrides,
        batched=args.batched,
        size=args.size,
        precision=args.precision,
        out=args.out,
        progress=progress,
    )
