"""The public functions, which the commands call too. docs/python.md describes them.

`overrides` are `key=value`, as in a shell. A `run` is a run folder, a weights file, or None for the newest
under runs/. PyTorch is imported only once a function is called, so that `frcnn --help` is quick.
"""

import logging
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from frcnn.config import Config, ConfigSource, load_config
from frcnn.data.samples import Data, Transform
from frcnn.errors import UserError
from frcnn.models.parts import Parts
from frcnn.outputs import Outputs, set_aside, shortened, written_by_old_predict
from frcnn.progress import Progress, silent
from frcnn.run_folder import RUNS, RunFolder, find_weights

if TYPE_CHECKING:
    from frcnn.data.records import Split
    from frcnn.inference.opening import Opened
    from frcnn.inference.predictor import Predictor
    from frcnn.inference.trained import Trained

log = logging.getLogger(__name__)
AnyPath = str | PathLike[str]
Figures = dict[str, Any]
MAX_CLUSTERS = 1000
EXPORT_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def dataset(config: ConfigSource, *overrides: str, progress: Progress = silent) -> Data:
    """Just what training on this dataset or config would see, or the error that it would raise."""
    from frcnn.data.dataset import load_for_training
    from frcnn.data.own_data import as_data
    from frcnn.weights.history import inherited_history

    settings = load_config(config, overrides)
    return as_data(load_for_training(settings, progress, inherited_history(settings, progress)), settings)


def train(
    config: ConfigSource = "custom",
    *overrides: str,
    out: AnyPath | None = None,
    resume: bool = False,
    data: Data | None = None,
    transform: Transform | None = None,
    parts: Parts | None = None,
    callbacks: Sequence[object] = (),
    progress: Progress = silent,
) -> Path:
    """Train from a config file, a shipped config's name, a dict or a dataset. Returns the run folder."""
    settings, folder, name = load_config(config, overrides), _optional(out), "run"
    if not isinstance(config, Mapping):
        path = _path(config)
        name, home = path.resolve().name if path.is_dir() else path.stem, RunFolder(path.parent)
        if resume and folder is None and path == home.config and home.record.exists():
            folder = home.path

    from frcnn.training import loop

    return loop.train(settings, folder, name, progress, resume, callbacks, data, transform, parts).path


def load(run: AnyPath | None, *overrides: str, parts: Parts | None = None) -> "Predictor":
    """Open a run, to call on images."""
    from frcnn.inference.predictor import Predictor
    from frcnn.reports.drawing import draw_prediction

    return Predictor(_open(run, overrides, parts), draw_prediction)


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
    """Score a run, write its result files, and return the dict that metrics.json holds.

    With `detections`, score that results file or devkit folder. `run` may then be a config or a dataset.
    """
    from frcnn.evaluation.metrics import score
    from frcnn.inference.engine import detect_records, detection_limit
    from frcnn.reports.eval_files import EVAL_FILES, write_eval_files
    from frcnn.reports.tables import metrics_table

    if detections is not None and run is not None and out is None and data is None:
        return _score_files(run, overrides, _path(detections), category_ids, json, progress)
    if detections is not None or category_ids is not None or isinstance(run, Mapping):
        raise UserError("Use --detections as: eval CONFIG --detections PATH [key=value ...] [--json FILE]")
    if out is not None and RunFolder(_path(out)).record.exists():
        raise UserError(f"{out} is a run folder, whose metrics.json would be replaced. Choose another --out.")
    open_run, inputs = _scoring(run, overrides, data, parts, progress)
    outputs = Outputs("eval", [find_weights(_optional(run)), *inputs])
    folder = None if out is None else outputs.claim_folder(_path(out), EVAL_FILES)
    write_json = _json_writer(json, outputs)

    run_folder, engine, dataset = open_run()
    split, classes = dataset.splits["val"], dataset.classes
    variant = f"-{zlib.crc32(ascii(sorted(inputs)).encode()):08x}" if inputs else ""
    usual = run_folder.path / "eval" / (shortened(re.sub(r"\W+", "-", split.name)) + variant)
    folder = folder or outputs.claim_default(usual, EVAL_FILES)
    with _within_memory(split):
        results = detect_records(engine, split.records, progress)
        metrics = score(split, results, classes, detection_limit(split.records, engine.config))
        log.info("%s", metrics_table(metrics))
        write_eval_files(outputs, folder, metrics, split, results, classes, engine.config.eval.pictures)
    write_json(metrics)
    log.info("Result files and pictures are in %s", folder)
    return metrics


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

    weights = find_weights(_optional(run))
    open_run, inputs = _scoring(run, overrides, data, parts, progress)
    outputs = Outputs("explain", [weights, *inputs])
    write_json = _json_writer(json, outputs)
    if out is None:
        path = outputs.claim_default(weights.parent / PAGE)
    else:
        path = outputs.claim_folder(_path(out), [PAGE]) / PAGE

    run_folder, engine, dataset = open_run()
    split = dataset.splits["val"]
    with _within_memory(split):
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


def predict(
    run: AnyPath,
    inputs: AnyPath | Iterable[AnyPath],
    *overrides: str,
    out: AnyPath | None = None,
    draw_from: float = 0.5,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Detect objects in images, folders or videos. Returns the folder of drawings and detections.json."""
    from frcnn.inference.media import LOOKED_AT, find_media, plan_drawings
    from frcnn.reports.predictions import DETECTIONS, predict_media

    paths = [_path(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    folder = _optional(out) or RUNS / "predict" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    if not paths or _path(run).suffix.lower() in LOOKED_AT:
        raise UserError("Name the run and then the images, as in: predict runs/NAME photo.jpg")
    if folder.suffix.lower() in LOOKED_AT | {".json"} and not folder.is_dir():
        raise UserError(f"--out takes a folder, not a file such as {folder}.")
    if not 0 <= draw_from <= 1:
        raise UserError(f"--draw-from is a score from 0 to 1, such as 0.3, not {draw_from:g}.")
    files = find_media(paths)
    outputs = Outputs("predict", [find_weights(_path(run)), *paths, *overrides])
    from_old_version = DETECTIONS in written_by_old_predict(folder) and not outputs.may_write(
        folder / DETECTIONS
    )
    outputs.claim_folder(folder, [] if from_old_version else [DETECTIONS])

    opened, media = _open(run, overrides, parts), plan_drawings(files, folder, outputs)
    if from_old_version:
        set_aside(folder / DETECTIONS)
    if failed := predict_media(opened, media, folder, outputs, draw_from, progress):
        raise UserError(f"{failed} of the {len(media)} files could not be read. They are named above.")
    return folder


def export(
    run: AnyPath | None = None,
    *overrides: str,
    out: AnyPath | None = None,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Write the whole detector as ONNX, once it agrees with PyTorch, and return the file's path."""
    if not all(map(find_spec, EXPORT_PACKAGES)):
        packages = " ".join(EXPORT_PACKAGES)
        raise UserError(f"Export needs the 'export' extra. Install it with: pip install {packages}")

    from frcnn.export.graph import export_onnx, is_export

    weights = find_weights(_optional(run))
    outputs, file = Outputs("export", [weights]), _optional(out) or weights.with_suffix(".onnx")
    if file.is_dir() or (file.suffix != ".onnx" and not outputs.may_write(file)):
        raise UserError(f"--out takes a name such as model.onnx, and {file} is something else.")
    if not (earlier := not outputs.may_write(file) and is_export(file)):
        file = outputs.claim_default(file) if out is None else outputs.claim_file(file, "--out")

    opened = _open(run, [*overrides, "device=cpu", "precision=fp32"], parts)
    log.info("Exporting, which takes about a minute.")
    model, agreement = export_onnx(opened, progress)
    if earlier:  # so that no program goes on loading it
        set_aside(file)
    outputs.write(file, model)
    log.info("%s\nThe model is %s", agreement, file)
    return file


def check(
    config: ConfigSource,
    *overrides: str,
    out: AnyPath | None = None,
    json: AnyPath | None = None,
    progress: Progress = silent,
) -> Figures:
    """Audit a dataset and draw a contact sheet. Problems are returned, not raised, even `fatal` ones."""
    settings, outputs = load_config(config, overrides), Outputs("check")

    from frcnn.data.audit import audit
    from frcnn.data.dataset import load_for_audit
    from frcnn.reports.contact_sheet import SHEET, contact_sheet
    from frcnn.reports.tables import audit_text
    from frcnn.weights.history import inherited_history

    write_json, folder = _json_writer(json, outputs), _report_folder(out, outputs, settings, [SHEET])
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
    from frcnn.reports.anchor_report import PLOTS, anchor_report

    write_json, folder = _json_writer(json, outputs), _report_folder(out, outputs, settings, PLOTS)
    figures, text, plots = anchor_report(load_annotations(settings, progress), settings, clusters, normalised)
    for name, plot in plots.items():
        with outputs.writing(folder / name) as scratch:
            plot.savefig(scratch)
    write_json(figures)
    log.info("%s\n\nThe plots are in %s", text, folder)
    return figures


def _open(run: AnyPath | None, overrides: Sequence[str], parts: Parts | None) -> "Opened":
    from frcnn.inference.opening import open_weights

    return open_weights(_optional(run), overrides, parts)


def _scoring(
    run: AnyPath | None, overrides: Sequence[str], data: Data | None, parts: Parts | None, progress: Progress
) -> tuple[Callable[[], "Trained"], list[str]]:
    """A function that opens the run with its data, and the words that tell this call from others."""
    from frcnn.data.holdout import record_checksum
    from frcnn.inference.trained import open_run

    opened = cache(lambda: open_run(_optional(run), overrides, progress, data, parts))
    if data is None:
        return opened, [*overrides]
    checksums = [record_checksum(record) for record in opened().dataset.splits["val"].records]
    return opened, [*overrides, f"data={zlib.crc32(ascii(checksums).encode()):08x}"]


def _score_files(
    source: ConfigSource,
    overrides: Sequence[str],
    detections: Path,
    category_ids: str | None,
    json: AnyPath | None,
    progress: Progress,
) -> Figures:
    from frcnn.analysis.autoconfig import with_limits_for
    from frcnn.data.dataset import load_for_scoring
    from frcnn.evaluation.metrics import score
    from frcnn.inference.engine import detection_limit
    from frcnn.inference.result_reader import read_results
    from frcnn.inference.trained import load_for_run
    from frcnn.reports.tables import metrics_table
    from frcnn.weights.file import read_info

    info = None
    if not isinstance(source, Mapping):
        source = _path(source)
        run = RunFolder(source if source.is_dir() else source.parent)
        info = read_info(run.weights) if run.weights.exists() else None
        source = run.config if source.is_dir() and (info or run.record.exists()) else source
    config = load_config(source, overrides)
    given = source if isinstance(source, Path) else str(source)
    write_json = _json_writer(json, Outputs("eval", [given, detections, str(category_ids), *overrides]))

    if info:
        dataset = load_for_run(run.weights, info, config, progress, open_images=False)
    else:
        dataset = load_for_scoring(config, progress, open_images=False)
    split = dataset.splits["val"]
    config, note = with_limits_for(config, split.records)
    if note:
        log.info("%s", note)
    results = read_results(detections, split, dataset.classes, category_ids)
    metrics = score(split, results, dataset.classes, detection_limit(split.records, config))
    log.info("%s", metrics_table(metrics))
    write_json(metrics)
    return metrics


def _json_writer(json: AnyPath | None, call: Outputs) -> Callable[[Figures], None]:
    """Claims the file now, to write it after the work. The command's other outputs are not for it to take."""
    if json is None:
        return lambda figures: None
    outputs = Outputs(f"{call.command} --json", call.inputs)
    file = outputs.claim_file(_path(json), "--json")
    return lambda figures: outputs.write_json(file, figures)


def _report_folder(out: AnyPath | None, outputs: Outputs, config: Config, files: Sequence[str]) -> Path:
    """Where a command that reads only a dataset puts its pictures."""
    if out is not None:
        return outputs.claim_folder(_path(out), files)
    return outputs.claim_default(RUNS / outputs.command / (config.data.root or Path()).resolve().name, files)


def _within_memory(split: "Split") -> AbstractContextManager[None]:
    from frcnn.inference.memory import within_memory

    largest = max(split.records, key=lambda record: record.height * record.width)
    return within_memory(
        f"the images, of which the largest is {largest.path or largest.id}, {largest.width}×{largest.height}"
    )


def _path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def _optional(path: AnyPath | None) -> Path | None:
    return None if path is None else _path(path)
