"""Follow every object through the stages, and write report.html: where each was lost."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from frcnn.cli.arguments import add_json, add_run, run_and_overrides, write_json
from frcnn.progress import Progress

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for report.html (default: the run folder)")
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    from frcnn.analysis.explanation import explain
    from frcnn.analysis.funnel import collect_funnel, follow_objects, follow_training
    from frcnn.analysis.preferences import anchor_preferences
    from frcnn.inference.trained import open_run
    from frcnn.reports.explain_page import explain_page, explain_text

    run_folder, engine, dataset = open_run(*run_and_overrides(args), progress)
    path = (args.out or run_folder.path) / "report.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    split = dataset.splits["val"]
    followed = follow_objects(engine, split.records, progress)
    results, funnel = [image.result for image in followed], collect_funnel(split.records, followed)
    training = follow_training(engine, split.records, progress)
    report = explain(split, results, funnel, training, dataset.classes, engine.config)

    preferences = anchor_preferences(engine, split.records)
    page = explain_page(run_folder.path.resolve().name, report, split, results, funnel, preferences)
    path.write_text(page, encoding="utf-8", errors="replace")
    write_json(args.json, report)
    log.info("%s\nThe report is %s", explain_text(report), path)
