"""From opened weights to a checked ONNX file's content."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from frcnn.data.dataset import read_training_split
from frcnn.data.own_data import for_scoring
from frcnn.data.records import Dataset, Record
from frcnn.data.samples import Data
from frcnn.export.check import check_export
from frcnn.export.frame import Form
from frcnn.export.graph import to_onnx
from frcnn.export.images import at_size, calibration_batches, photos_to_check, some
from frcnn.export.measuring import Measured, measure_in_turns
from frcnn.export.precision import in_fp16, in_int8
from frcnn.inference.engine import AnyEngine, Engine, ExportedEngine
from frcnn.inference.exported import ExportedModel
from frcnn.inference.opening import Opened
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.inference.trained import scoring_data
from frcnn.models.build import output_layers
from frcnn.models.detector import Detector
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.exported import export_metadata

log = logging.getLogger(__name__)
MOST_SCORED = 200  # images


class Exported(NamedTuple):
    content: bytes
    agreement: str
    measured: dict[str, Measured]  # in lower precision, PyTorch in fp32 and then each runtime
    measured_on: str


def export_onnx(
    opened: Opened[Engine], form: Form, precision: str, data: Data | None, progress: Progress
) -> Exported:
    """Raises if a runtime does not agree with PyTorch."""
    (weights, info, engine), config = opened, opened.engine.config
    runtimes = usable_runtimes(config.runtime)
    if form.size and config.input.tile and max(form.size) > config.input.tile:
        side = config.input.tile
        raise UserError(f"The graph of a tiled run takes one tile. Give --size {side}x{side}.")
    dataset = _dataset(opened, data, precision == "int8", progress)
    records = dataset.splits["val"].records if dataset else []
    model = _lowered(opened, precision, data, records, progress)

    log.info("Exporting, which takes about a minute.")
    graph = to_onnx(model, config, form)
    onnx.helper.set_model_props(graph, export_metadata(weights, info._replace(config=config), precision))
    agreement = check_export(
        graph, engine, form, photos_to_check(records, config), precision == "fp32", progress
    )
    if precision == "fp32" or dataset is None:
        return Exported(graph.SerializeToString(), agreement, {}, "")

    engines: dict[str, AnyEngine] = {"PyTorch, fp32": engine}
    for runtime in runtimes:
        exported = ExportedModel(graph, config, runtime)
        engines[f"{RUNTIMES[runtime]}, {precision}"] = ExportedEngine(exported, config, engine.runtime)
    scored = some(records, MOST_SCORED)
    where = f"{len(scored)} of the {len(records)} images of '{dataset.splits['val'].name}'"
    if form.size and not config.input.tile:
        scored, where = [at_size(record, *form.size) for record in scored], f"{where}, resized"
    measured = measure_in_turns(engines, scored, len(dataset.classes), progress)
    return Exported(graph.SerializeToString(), agreement, measured, where)


def _dataset(
    opened: Opened[Engine], data: Data | None, is_needed: bool, progress: Progress
) -> Dataset | None:
    """Weights are often exported far from their data."""
    try:
        return scoring_data(opened, data, progress)
    except UserError as error:
        if is_needed:
            raise UserError(f"int8 is calibrated and scored on the run's images. {error}") from error
        log.info("Going on without the run's images. %s", str(error).splitlines()[0])
        return None


def _lowered(
    opened: Opened[Engine], precision: str, data: Data | None, scored: Sequence[Record], progress: Progress
) -> Detector:
    (model, config, _), info = opened.engine, opened.info
    if precision != "int8":
        return in_fp16(model) if precision == "fp16" else model
    if data is None:
        paths = {record.path for record in scored}
        split = read_training_split(config, info.classes, progress)
        records = [record for record in split.records if record.path and record.path not in paths]
    else:
        classes = dict(zip(info.classes, info.category_ids, strict=True))
        own = for_scoring(data._replace(val=None), classes, config, progress).splits["val"].records
        records = [record for record in own if str(record.id) not in info.held_out]
    if not records:
        raise UserError(
            f"{config.data.location} has no training images to calibrate int8 with. Set data.root."
        )
    return in_int8(model, calibration_batches(records, config, progress), output_layers(config))
