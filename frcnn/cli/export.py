"""Write the whole detector as ONNX, and check it against PyTorch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn import api
from frcnn.cli.arguments import add_run, run_and_overrides
from frcnn.utils.progress import Progress


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="the file to write (default: model.onnx in the run folder). A name that ends in .safetensors "
        "gets a copy of the weights that is safe to share",
    )
    parser.add_argument(
        "--batched", action="store_true", help="make the model take a batch of images of one size"
    )
    parser.add_argument(
        "--size",
        metavar="WxH",
        help="make the model take only this image size, as TensorRT prefers. It is slower on a CPU",
    )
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
