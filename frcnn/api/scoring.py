"""The public function that scores a model, or a file of detections from any tool."""

import logging
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.common import (
    AnyPath,
    Figures,
    as_path,
    json_writer,
    open_any_model,
    opener_and_inputs,
    optional_path,
    within_memory_for,
)
from frcnn.config import ConfigSource, load_config, override_config
from frcnn.data.samples import Data
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs, shortened
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RunFolder, find_weights

log = logging.getLogger(__name__)


def evaluate(
    run: ConfigSource | None = None,
    *overrides: str,
    data: Data | None = None,
    parts: Parts | None = None,
    detections: AnyPath | None = None,
    category_ids: str | None = None,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Figures:
    """Score a model, write its result files, and return the dict that metrics.json holds.

    Args:
        run: A run folder, a weights file or an ONNX file. The default is the newest run. With `detections`,
            it may also be a config or a dataset's path.
        *overrides: Settings such as `"data.val=test"`. Weights outside their run folder need `data.root`.
        data: Your own samples, instead of `data.root`.
        parts: The parts of your own that the model was trained with.
        detections: COCO results, or a VOC or DOTA result file or folder, to score instead of a model.
        category_ids: How that file numbers the classes: dataset, plus1, minus1, from0 or from1.
        out: The folder for the result files and pictures. The default is `RUN/eval/SPLIT`.
        json: A file to write the returned dict to as well.
        progress: A function that is told how far the work has come.

    Example:
        ap = frcnn.evaluate("runs/helmets", "data.val=test")["ap"]
    """
    from frcnn.evaluation.metrics import ap_name, leading, leading_prefix, score
    from frcnn.evaluation.summary import log_scores
    from frcnn.explain.eval_files import EVAL_FILES, write_eval_files
    from frcnn.inference.engine import Engine, detect_records, detection_limit
    from frcnn.weights.exported import is_onnx

    if detections is not None and run is not None and out is None and data is None:
        return _score_files(run, overrides, as_path(detections), category_ids, json, progress)
    if detections is not None or category_ids is not None or isinstance(run, Mapping):
        raise UserError("Use --detections as: eval CONFIG --detections PATH [key=value ...] [--json FILE]")
    if out is not None and RunFolder(as_path(out)).record.exists():
        raise UserError(f"{out} is a run folder, whose metrics.json would be replaced. Choose another --out.")
    open_run, inputs = opener_and_inputs(
        lambda: open_any_model(run, overrides, parts), overrides, data, progress
    )
    weights = find_weights(optional_path(run))
    outputs = Outputs("eval", [weights, *inputs])
    folder = None if out is None else outputs.claim_folder(as_path(out), EVAL_FILES)
    write_json = json_writer(json, outputs)

    run_folder, engine, dataset = open_run()
    split, classes = dataset.splits["val"], dataset.classes
    variant = f"-{zlib.crc32(ascii(sorted(inputs)).encode()):08x}" if inputs else ""
    variant = f"-{shortened(weights.name)[:40]}" * is_onnx(weights) + variant
    usual = run_folder.path / "eval" / (shortened(re.sub(r"\W+", "-", split.name)) + variant)
    folder = folder or outputs.claim_default(usual, EVAL_FILES)
    with within_memory_for(split):
        results = detect_records(engine, split.records, progress)
        metrics = score(split, results, classes, detection_limit(split.records, engine.config))
        if isinstance(engine, Engine) and engine.runtime.precision != "fp32" and metrics["ap"] is not None:
            exact = detect_records(engine._replace(runtime=engine.runtime.in_fp32()), split.records, progress)
            in_fp32 = score(split, exact, classes, metrics["max_detections"])
            metrics |= {f"{each}ap_in_fp32": in_fp32[f"{each}ap"] for each in ("", leading_prefix(metrics))}
            name, precision = ap_name(metrics), engine.runtime.precision
            log.info(
                "The %s is %.3f in %s, and %.3f in fp32.",
                *(name, leading(metrics)["ap"], precision, leading(in_fp32)["ap"]),
            )
        write_eval_files(outputs, folder, metrics, split, results, classes, engine.config.eval.pictures)
    write_json(metrics)
    log.info("Result files and pictures are in %s", folder)
    log_scores(metrics, dataset.format)
    return metrics


def _score_files(
    source: ConfigSource,
    overrides: Sequence[str],
    detections: Path,
    category_ids: str | None,
    json: AnyPath | None,
    progress: Progress,
) -> Figures:
    """Score a file of detections on the validation images of a run, a config or a dataset."""
    from frcnn.autoconfig.limits import with_limits_for
    from frcnn.data.dataset import load_for_scoring
    from frcnn.evaluation.metrics import score
    from frcnn.evaluation.result_reader import read_results
    from frcnn.evaluation.summary import log_scores
    from frcnn.inference.engine import detection_limit
    from frcnn.inference.trained import load_for_run
    from frcnn.weights.file import read_info

    info, names_run = None, False
    if not isinstance(source, Mapping):
        source = as_path(source)
        run = RunFolder(source if source.is_dir() else source.parent)
        info = read_info(run.weights) if run.weights.exists() else None
        names_run = source.is_dir() or source.suffix in (".onnx", ".safetensors")
        source = run.config if names_run and (info or run.record.exists()) else source
    config = override_config(info.config, overrides) if info and names_run else load_config(source, overrides)
    given = source if isinstance(source, Path) else str(source)
    write_json = json_writer(json, Outputs("eval", [given, detections, str(category_ids), *overrides]))

    if info:
        dataset = load_for_run(run.weights, info, config, progress, open_images=False)
    else:
        dataset = load_for_scoring(config, progress, open_images=False)
    split = dataset.splits["val"]
    config, note = with_limits_for(config, split.records)
    if note:
        log.info("%s", note)
    results = read_results(detections, split, dataset.classes, category_ids, config.task)
    metrics = score(split, results, dataset.classes, detection_limit(split.records, config))
    write_json(metrics)
    log_scores(metrics, dataset.format)
    return metrics
