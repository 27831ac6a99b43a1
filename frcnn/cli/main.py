"""The entry point of the `frcnn` command and of the scripts in tools/."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from frcnn import __version__
from frcnn.cli import anchors, check, evaluate, explain, export, predict, train
from frcnn.cli.terminal import open_terminal
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.text import printable

COMMANDS = {
    "train": train,
    "eval": evaluate,
    "check": check,
    "anchors": anchors,
    "explain": explain,
    "predict": predict,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 0, 1 after an error, or 128 plus a signal's number."""
    words = list(sys.argv[1:] if argv is None else argv)
    chooser = ArgumentParser(prog="frcnn", description="Train, evaluate and use Faster R-CNN.")
    chooser.add_argument("--version", action="version", version=f"frcnn {__version__}")
    subparsers = chooser.add_subparsers(dest="command", required=True)
    parsers = {
        name: subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        for name, module in COMMANDS.items()
    }
    name = chooser.parse_args(words[:1]).command
    COMMANDS[name].add_arguments(parsers[name])
    parsers[name].add_argument("-v", "--verbose", action="store_true", help="also show details and reasons")
    args = parsers[name].parse_intermixed_args(words[1:])
    try:
        with open_terminal(args.verbose) as terminal:
            COMMANDS[name].run(args, terminal)
    except (UserError, OSError) as error:
        status = error.status if isinstance(error, RunStopped) else 1
        print("error: " * (status == 1) + printable(str(error)), file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
    return 0
