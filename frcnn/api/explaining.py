"""The public function that writes the report on a run."""

import logging
from pathlib import Path

from frcnn.api.common import (
    AnyPath,
    as_path,
    json_writer,
    opener_and_inputs,
    optional_path,
    within_memory_for,
)
from frcnn.data.samples import Data
from frcnn.models.parts import Parts, as_parts
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import find_weights

log = logging.getLogger(__name__)


def explain(
    run: AnyPath | None = None,
    *overrides: str,
    data: Data | None = None,
    parts: Parts | None = None,
    against: AnyPath | None = None,
    quick: bool = False,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Path:
    """Write an HTML report on how good a model is, what it gets wrong and what to do next.

    Args:
        run: A run folder or a weights file. The default is the newest run under `runs/`.
        overrides: Settings such as `"data.val=test"`.
        data: Your own samples to score, instead of the run's dataset.
        parts: The custom parts that the model was trained with, if any.
        against: Another run to compare this one with.
        quick: Whether to skip trying other settings and checking the training labels.
        out: The folder for the report. The default is the run's folder.
        json: A file to write all findings to. docs/report.md lists its keys.
        progress: A function that is called as the work advances.

    Returns:
        The path of the report. A CSV file of the labels that are probably wrong is written beside it.

    Example:
        page = frcnn.explain("runs/helmets", quick=True)
    """
    from frcnn.explain.commands import Commands
    from frcnn.explain.comparison import open_other
    from frcnn.explain.findings import examine
    from frcnn.explain.report.page import PAGE, explain_page
    from frcnn.explain.report.suspects_file import SUSPECTS, suspects_csv
    from frcnn.explain.report.terminal import explain_text
    from frcnn.explain.subject import ExplainedModel
    from frcnn.inference.opening import open_weights
    from frcnn.weights.file import read_weights

    weights = find_weights(optional_path(run))
    other_weights = None if against is None else find_weights(as_path(against))
    open_run, inputs = opener_and_inputs(
        lambda: open_weights(optional_path(run), overrides, parts), overrides, data, progress
    )
    compared = [f"against={other_weights.resolve()}"] if other_weights else []
    outputs = Outputs("explain", [weights, *inputs, *compared])
    write_json = json_writer(json, outputs)
    if out is None:
        path = outputs.claim_default(weights.parent / PAGE)
    else:
        path = outputs.claim_folder(as_path(out), [PAGE]) / PAGE
    listing = outputs.claim_default(path.with_name(path.name.replace("report", SUSPECTS)).with_suffix(".csv"))

    run_folder, engine, dataset = open_run()
    subject = ExplainedModel(
        engine, read_weights(weights)[0].config, overrides, as_parts(parts), len(dataset.classes)
    )
    other = open_other(other_weights, subject, dataset, progress) if other_weights else None
    with within_memory_for(dataset.splits["val"]):
        findings = examine(
            subject, dataset, data, other, quick, Commands(run_folder, weights, overrides), progress
        )
        page = explain_page(run_folder.path.resolve().name, findings, listing.name)
    outputs.write(path, page)
    outputs.write(listing, suspects_csv(findings.report["suspect_labels"]))
    write_json(findings.report)
    log.info(
        "%s\nThe report is %s. Any labels that are probably wrong are listed beside it, in %s",
        explain_text(findings),
        path,
        listing.name,
    )
    return path
