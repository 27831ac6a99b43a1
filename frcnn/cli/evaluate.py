"""Score a run, or anyone's detections."""

import logging
import re
import zlib
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from frcnn.cli.arguments import add_json, add_run, run_and_overrides, write_json
from frcnn.config import load_config
from frcnn.errors import UserError
from frcnn.progress import Progress
from frcnn.run_folder import RunFolder

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, also=", or with --detections a config")
    parser.add_argument(
        "--detections", type=Path, metavar="PATH", help="a VOC results folder or COCO results JSON to score"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for result files and pictures (default: RUN/eval/SPLIT)"
    )
    add_json(parser)


def run(args: Namespace, progress: Progress) -> None:
    path, overrides = run_and_overrides(args)
    if args.detections is None:
        metrics = _score_run(path, overrides, args.out, progress)
    elif path is None or args.out is not None:
        raise UserError("Use --detections as: eval CONFIG --detections PATH [key=value ...] [--json FILE]")
    else:
        metrics = _score_files(path, overrides, args.detections, progress)
    write_json(args.json, metrics)


def _score_run(
    path: Path | None, overrides: list[str], out: Path | None, progress: Progress
) -> dict[str, Any]:
    from frcnn.evaluation.metrics import score
    from frcnn.evaluation.result_files import write_coco_results, write_devkit_files
    from frcnn.inference.engine import detect_records, detection_limit
    from frcnn.inference.trained import open_run
    from frcnn.reports.drawing import draw_examples, save_pictures
    from frcnn.reports.tables import metrics_table

    if out and RunFolder(out).config.exists():
        raise UserError(f"{out} is a run folder, whose metrics.json would be replaced. Choose another --out.")
    run_folder, engine, dataset = open_run(path, overrides, progress)
    split, classes = dataset.splits["val"], dataset.classes
    results = detect_records(engine, split.records, progress)
    metrics = score(split, results, classes, detection_limit(split.records, engine.config))
    log.info("%s", metrics_table(metrics))

    variant = f"-{zlib.crc32(ascii(sorted(overrides)).encode()):08x}" if overrides else ""
    out = out or run_folder.path / "eval" / (re.sub(r"\W+", "-", split.name) + variant)
    write_json(out / "metrics.json", metrics)
    write_coco_results(out / "detections.json", split, results)
    write_devkit_files(out / "results", split, results, classes)
    save_pictures(
        out / "pictures", draw_examples(split.records, results, classes, engine.config.eval.pictures)
    )
    log.info("Result files and pictures are in %s", out)
    return metrics


def _score_files(path: Path, overrides: list[str], detections: Path, progress: Progress) -> dict[str, Any]:
    from frcnn.analysis.autoconfig import with_limits_for
    from frcnn.data.dataset import load_for_scoring
    from frcnn.evaluation.metrics import score
    from frcnn.evaluation.result_files import read_results
    from frcnn.inference.engine import detection_limit
    from frcnn.reports.tables import metrics_table
    from frcnn.weights.file import read_info

    run_folder = RunFolder(path if path.is_dir() else path.parent)
    config = load_config(run_folder.config if path.is_dir() else path, overrides)
    info = read_info(run_folder.weights) if run_folder.weights.exists() else None
    classes, held_out = (info.classes, info.held_out) if info else ([], None)
    dataset = load_for_scoring(config, progress, open_images=False, classes=classes, held_out=held_out)
    split = dataset.splits["val"]
    config, note = with_limits_for(config, split.records)
    if note:
        log.info("%s", note)
    results = read_results(detections, split, dataset.classes)
    metrics = score(split, results, dataset.classes, detection_limit(split.records, config))
    log.info("%s", metrics_table(metrics))
    return metrics
