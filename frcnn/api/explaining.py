"""The report on a run."""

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
from frcnn.models.parts import Parts
from frcnn.outputs import Outputs
from frcnn.progress import Progress, silent
from frcnn.run_folder import find_weights

log = logging.getLogger(__name__)


def explain(
    run: AnyPath | None = None,
    *overrides: str,
    data: Data | None = None,
    parts: Parts | None = None,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Path:
    """Follow every object through the stages, and return the path of the report on where each was lost."""
    from frcnn.analysis import explanation
    from frcnn.analysis.funnel import collect_funnel, follow_objects, follow_training
    from frcnn.analysis.preferences import anchor_preferences
    from frcnn.reports.explain_page import PAGE, explain_page, explain_text

    weights = find_weights(optional_path(run))
    open_run, inputs = opener_and_inputs(run, overrides, data, parts, progress)
    outputs = Outputs("explain", [weights, *inputs])
    write_json = json_writer(json, outputs)
    if out is None:
        path = outputs.claim_default(weights.parent / PAGE)
    else:
        path = outputs.claim_folder(as_path(out), [PAGE]) / PAGE

    run_folder, engine, dataset = open_run()
    split = dataset.splits["val"]
    with within_memory_for(split):
        followed = follow_objects(engine, split.records, progress)
        results, funnel = [image.result for image in followed], collect_funnel(split.records, followed)
        training = follow_training(engine, split.records, progress)
        report = explanation.explain(split, results, funnel, training, dataset.classes, engine.config)
        preferences = anchor_preferences(engine, split.records)
        page = explain_page(run_folder.path.resolve().name, report, split, results, funnel, preferences)
    outputs.write(path, page)
    write_json(report)
    log.info("%s\nThe report is %s", explain_text(report), path)
    return path
