"""The steps of an export: lower the precision, build the graph, check it, and measure it."""

import logging
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import onnx

from frcnn.data.dataset import read_training_split
from frcnn.data.own_data import for_scoring
from frcnn.data.records import Dataset, Record
from frcnn.data.samples import Data
from frcnn.export.check import check_export
from frcnn.export.graph import to_onnx
from frcnn.export.images import at_size, calibration_batches, photos_to_check, seeded_sample
from frcnn.export.measuring import int8_verdict, measure_in_turns, precision_table
from frcnn.export.precision import in_fp16, in_int8
from frcnn.export.processing import InputForm
from frcnn.inference.engine import AnyEngine, Engine, ExportedEngine
from frcnn.inference.exported import ExportedModel, merges_tiles
from frcnn.inference.opening import Opened
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.inference.trained import scoring_data
from frcnn.models.build import output_layers
from frcnn.models.detector import Detector
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.weights.exported import export_metadata
from frcnn.weights.history import find_history

log = logging.getLogger(__name__)
MAX_SCORED_IMAGES = 200


class Exported(NamedTuple):
    content: bytes  # of the ONNX file
    report: str  # the result of the check and, for fp16 and int8, a table of AP and latency


def export_onnx(
    opened: Opened[Engine], form: InputForm, precision: str, data: Data | None, progress: Progress
) -> Exported:
    """Return the content of the ONNX file. Raise a `UserError` if a runtime does not agree with PyTorch."""
    engine, config = opened.engine, opened.engine.config
    usable_runtimes(config.runtime)  # a missing runtime is reported before the slow steps
    if form.size and config.input.tile and max(form.size) > config.input.tile:
        side = config.input.tile
        raise UserError(
            f"With input.tile and --size, the graph takes one tile at a time. Give --size {side}x{side}, or "
            "remove --size."
        )
    dataset = _find_dataset(opened, data, precision == "int8", progress)
    records = dataset.splits["val"].records if dataset else []
    model: Detector = engine.model
    if precision == "fp16":
        model = in_fp16(model)
    elif precision == "int8":
        batches = calibration_batches(_training_records(opened, data, records, progress), config, progress)
        model = in_int8(model, batches, output_layers(config))

    log.info("Exporting the model. This takes about a minute.")
    graph = to_onnx(model, config, form, precision)
    metadata = export_metadata(opened.weights, opened.info._replace(config=config), precision)
    onnx.helper.set_model_props(graph, metadata)
    report = check_export(
        graph, engine, form, photos_to_check(records, config), precision == "fp32", progress
    )
    if precision != "fp32" and dataset is not None:
        graphs = {precision: graph}
        if precision == "int8":
            log.info("Exporting the model in fp32 too, to see whether int8 is faster on this CPU.")
            graphs = {"fp32": to_onnx(engine.model, config, form, "fp32")} | graphs
        report += "\n" + _compare_precisions(graphs, engine, form, dataset, progress)
    if config.input.tile and not merges_tiles(graph):
        cause = "With --batched or --size" if form.is_padded else "For masks and rotated boxes"
        log.warning(
            "%s, the graph cannot merge tiles, so it takes one tile of up to %d px. Run the file with frcnn, "
            "which cuts the image and merges the tiles, or do that in your own program.",
            *(cause, config.input.tile),
        )
    return Exported(graph.SerializeToString(), report)


def _find_dataset(
    opened: Opened[Engine], data: Data | None, is_needed: bool, progress: Progress
) -> Dataset | None:
    """Return the run's dataset. Unless it `is_needed`, return None if it is not on this machine."""
    try:
        return scoring_data(opened, data, progress)
    except UserError as error:
        if is_needed:
            raise UserError(f"int8 is calibrated and scored on the run's images. {error}") from error
        log.info("The run's images are not available, so the export is checked on generated images only.")
        log.debug("%s", error)
        return None


def _training_records(
    opened: Opened[Engine], data: Data | None, scored: Sequence[Record], progress: Progress
) -> list[Record]:
    """Return the images to calibrate int8 on: the training images, without any that are `scored`."""
    config, info = opened.engine.config, opened.info
    if data is None:
        scored_paths = {record.path for record in scored}
        split = read_training_split(config, info.classes, progress)
        records = [record for record in split.records if record.path and record.path not in scored_paths]
    else:
        classes = dict(zip(info.classes, info.category_ids, strict=True))
        given = for_scoring(data._replace(val=None), classes, config, progress).splits["val"].records
        held_out = find_history(info, progress=progress).held_out
        records = [record for record in given if str(record.id) not in held_out]
    if not records:
        raise UserError(
            f"{config.data.location} has no training images to calibrate int8 with. Set data.root."
        )
    return records


def _compare_precisions(
    graphs: Mapping[str, onnx.ModelProto],
    engine: Engine,
    form: InputForm,
    dataset: Dataset,
    progress: Progress,
) -> str:
    """Return a table of the AP and the latency of PyTorch, and of each precision's graph in each runtime."""
    config, split = engine.config, dataset.splits["val"]
    engines: dict[str, AnyEngine] = {"PyTorch, fp32": engine}
    runtimes = usable_runtimes(config.runtime)
    for runtime, (precision, graph) in product(runtimes, graphs.items()):
        exported = ExportedModel(graph, config, runtime)
        engines[f"{RUNTIMES[runtime]}, {precision}"] = ExportedEngine(exported, config, engine.runtime)
    scored = seeded_sample(split.records, MAX_SCORED_IMAGES)
    images = f"{len(scored)} of the {len(split.records)} images of '{split.name}'"
    if form.size and not config.input.tile:
        scored, images = [at_size(record, *form.size) for record in scored], f"{images}, resized"
    measured = measure_in_turns(engines, scored, len(dataset.classes), progress)
    lines = [precision_table(measured, images)]
    for name in (RUNTIMES[runtime] for runtime in runtimes if "int8" in graphs):
        lines.append(int8_verdict(name, measured[f"{name}, fp32"], measured[f"{name}, int8"]))
    return "\n".join(lines)
