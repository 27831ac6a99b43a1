"""Audit a dataset: counts, problems, shared images and a contact sheet."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from frcnn.cli.arguments import add_config, add_json, report_folder, write_json
from frcnn.config import load_config
from frcnn.errors import UserError
from frcnn.progress import Progress

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the contact sheet (default: runs/check/NAME)"
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    config = load_config(args.config, args.overrides)

    from frcnn.data.audit import audit
    from frcnn.data.dataset import load_for_audit
    from frcnn.data.problems import Problem, summarise
    from frcnn.reports.contact_sheet import contact_sheet

    dataset = load_for_audit(config, progress)
    report = audit(dataset)
    write_json(args.json, report)
    log.info("%s data with %d classes\n\n%s\n", dataset.format.upper(), len(dataset.classes), _tables(report))
    if dataset.held_out:
        log.info("There is no validation split, so a seeded %.0f%% is held out.", 100 * config.data.holdout)
    problems = [Problem(**problem) for problem in report["problems"]]
    log.info("%s", f"Problems:\n{summarise(problems, examples=50)}" if problems else "No problems.")

    if sheet := contact_sheet(dataset):
        path = report_folder(args.out, "check", config) / "contact_sheet.jpg"
        sheet.save(path, quality=90)
        log.info("Look at %s to see that the boxes land on their objects.", path)
    if fatal := sum(problem.fatal for problem in problems):
        raise UserError(f"{fatal} of these problems must be settled before training. They are listed first.")


def _tables(report: dict[str, Any]) -> str:
    from frcnn.reports.tables import table

    splits = report["splits"]
    keys = (
        "source",
        "images",
        "labelled",
        "boxes",
        "background_images",
        "difficult",
        "crowd",
        "most_in_an_image",
    )
    by_split = [[use, *(counts[key] for key in keys)] for use, counts in splits.items()]
    by_class = [
        [name, *(counts["per_class"][name] for counts in splits.values())] for name in report["classes"]
    ]
    return (
        f"{table(['split', *(key.replace('_', ' ') for key in keys)], by_split)}\n\n"
        f"{table(['class', *splits], by_class)}"
    )
