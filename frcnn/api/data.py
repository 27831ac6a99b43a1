"""Looking at a dataset."""

import logging
from collections.abc import Sequence
from pathlib import Path

from frcnn.api.common import (
    AnyPath,
    Figures,
    as_path,
    json_writer,
)
from frcnn.config import Config, ConfigSource, load_config
from frcnn.data.samples import Data
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RUNS

log = logging.getLogger(__name__)
MAX_CLUSTERS = 1000


def dataset(config: ConfigSource, *overrides: str, progress: Progress = silent) -> Data:
    """Just what training on this dataset or config would see, or the error that it would raise."""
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
    """Audit a dataset and draw a contact sheet. Problems are returned, not raised, even `fatal` ones."""
    settings, outputs = load_config(config, overrides), Outputs("check")

    from frcnn.data.dataset import load_for_audit
    from frcnn.data.labels.audit import audit, audit_text
    from frcnn.explain.contact_sheet import SHEET, contact_sheet
    from frcnn.weights.history import inherited_history

    write_json, folder = json_writer(json, outputs), _report_folder(out, outputs, settings, [SHEET])
    dataset = load_for_audit(settings, progress, inherited_history(settings, progress))
    report = audit(dataset)
    write_json(report)
    log.info("%s", audit_text(report, settings.data.holdout))
    if sheet := contact_sheet(dataset):
        with outputs.writing(folder / SHEET) as scratch:
            sheet.save(scratch, quality=90)
        log.info("Look at %s to see that the boxes land on their objects.", folder / SHEET)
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
    """Audit the anchors against a dataset, cluster its boxes, fit better anchors, and draw the plots."""
    settings, outputs = load_config(config, overrides), Outputs("anchors")
    if not 1 <= clusters <= MAX_CLUSTERS:
        raise UserError(f"--clusters takes a number from 1 to {MAX_CLUSTERS}.")

    from frcnn.data.dataset import load_annotations
    from frcnn.explain.anchors.report import PLOTS, anchor_report

    write_json, folder = json_writer(json, outputs), _report_folder(out, outputs, settings, PLOTS)
    figures, text, plots = anchor_report(load_annotations(settings, progress), settings, clusters, normalised)
    for name, plot in plots.items():
        with outputs.writing(folder / name) as scratch:
            plot.savefig(scratch)
    write_json(figures)
    log.info("%s\n\nThe plots are in %s", text, folder)
    return figures


def _report_folder(out: AnyPath | None, outputs: Outputs, config: Config, files: Sequence[str]) -> Path:
    """Where a command that reads only a dataset puts its pictures."""
    if out is not None:
        return outputs.claim_folder(as_path(out), files)
    return outputs.claim_default(
        RUNS / outputs.command / (*config.data.roots, Path())[0].resolve().name, files
    )
