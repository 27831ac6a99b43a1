"""The public functions that read a dataset without training on it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from frcnn.api.common import AnyPath, Figures, as_path, json_writer
from frcnn.config import Config, ConfigSource, load_config
from frcnn.data.samples import Data
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RUNS

log = logging.getLogger(__name__)
MAX_CLUSTERS = 1000


def dataset(config: ConfigSource, *overrides: str, progress: Progress = silent) -> Data:
    """Return the images and labels exactly as a training would read them.

    Args:
        config: A dataset's path, a config file, a shipped config's name, or a dict of settings.
        overrides: Settings such as `"data.val=test"`.
        progress: A function that is called as the files are read.

    Raises:
        UserError: The dataset has a problem that would stop a training.

    Example:
        data = frcnn.dataset("my_dataset")
        print(data.classes, data.train[0].boxes)
    """
    from frcnn.data.dataset import load_for_training
    from frcnn.data.own_data import as_data
    from frcnn.weights.history import inherited_history

    settings = load_config(config, overrides)
    return as_data(load_for_training(settings, progress, inherited_history(settings, progress)), settings)


def check(
    config: ConfigSource,
    *overrides: str,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Figures:
    """Count a dataset's labels, list its problems, and draw some of its images with their boxes.

    Args:
        config: A dataset's path, a config file, a shipped config's name, or a dict of settings.
        overrides: Settings such as `"data.val=test"`.
        out: The folder for the drawing. The default is `runs/check/NAME`.
        json: A file to write the result to.
        progress: A function that is called as the files are read.

    Returns:
        The dict that `frcnn check --json` writes. A problem that would stop a training is not raised. It is
        listed under `problems`, with `fatal` set.

    Example:
        for problem in frcnn.check("my_dataset")["problems"]:
            print(problem["file"], problem["cause"])
    """
    settings, outputs = load_config(config, overrides), Outputs("check")

    from frcnn.data.dataset import load_for_audit
    from frcnn.data.labels.audit import audit, brief_audit, full_audit
    from frcnn.explain.contact_sheet import SHEET, contact_sheet
    from frcnn.weights.history import inherited_history

    write_json, folder = json_writer(json, outputs), _report_folder(out, outputs, settings, [SHEET])
    dataset = load_for_audit(settings, progress, inherited_history(settings, progress))
    report = audit(dataset)
    write_json(report)
    log.debug("%s", full_audit(report))
    log.info("%s", brief_audit(report, settings.data.roots))
    if sheet := contact_sheet(dataset):
        with outputs.writing(folder / SHEET) as scratch:
            sheet.save(scratch, quality=90)
        log.info("Open %s to check that the boxes are on their objects.", folder / SHEET)
    return report


def anchors(
    config: ConfigSource,
    *overrides: str,
    clusters: int = 9,
    normalised: bool = False,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Figures:
    """Measure how well the config's anchors match a dataset's boxes, fit better anchors, and draw plots.

    Args:
        config: A dataset's path, a config file, a shipped config's name, or a dict of settings.
        overrides: Settings such as `"input.short_side=512"`.
        clusters: The number of k-means clusters of the boxes' shapes, which are given for comparison.
        normalised: Whether to cluster the boxes as fractions of their image's size, and not in pixels.
        out: The folder for the plots. The default is `runs/anchors/NAME`.
        json: A file to write the result to.
        progress: A function that is called as the files are read.

    Returns:
        The dict that `frcnn anchors --json` writes. docs/anchors.md explains its keys.

    Example:
        result = frcnn.anchors("my_dataset")
        print(result["fitted"]["reach50"], result["yaml"])
    """
    settings, outputs = load_config(config, overrides), Outputs("anchors")
    if not 1 <= clusters <= MAX_CLUSTERS:
        raise UserError(f"--clusters must be between 1 and {MAX_CLUSTERS}, but is {clusters}.")

    from frcnn.data.dataset import load_annotations
    from frcnn.explain.anchors.report import PLOTS, anchor_report

    write_json, folder = json_writer(json, outputs), _report_folder(out, outputs, settings, PLOTS)
    figures, text, plots = anchor_report(load_annotations(settings, progress), settings, clusters, normalised)
    for name, plot in plots.items():
        with outputs.writing(folder / name) as scratch:
            plot.savefig(scratch)
    write_json(figures)
    log.info("%s\nThe plots are in %s", text, folder)
    return figures


def _report_folder(out: AnyPath | None, outputs: Outputs, config: Config, files: Sequence[str]) -> Path:
    """Claim and return the folder for a command's pictures: `out`, or else runs/COMMAND/DATASET."""
    if out is not None:
        return outputs.claim_folder(as_path(out), files)
    return outputs.claim_default(
        RUNS / outputs.command / (*config.data.roots, Path())[0].resolve().name, files
    )
