"""Finds out which images some weights trained on."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import DataSection
from frcnn.data.dataset import read_training_split
from frcnn.data.records import Split
from frcnn.data.splits.checksums import FileIdentities, recognise, record_checksum
from frcnn.data.splits.history import UNKNOWN, UNTRAINED, History, merged
from frcnn.data.splits.signatures import sign
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent
from frcnn.weights.file import is_torchvision, read_info, read_metadata
from frcnn.weights.history_file import read_history
from frcnn.weights.metadata import WeightsInfo
from frcnn.weights.migrations import history_in_old_metadata, read_record
from frcnn.weights.run_folder import RunFolder, find_weights


def inherited_history(config: Config, progress: Progress = silent) -> History:
    """Return the history of the weights in `train.init_from`, which is empty if there are none."""
    if not starts_from_run(config):
        return UNTRAINED
    return find_history(read_info(find_weights(config.train.init_from)), config.data, progress)


def starts_from_run(config: Config) -> bool:
    """Return whether `train.init_from` gives weights that frcnn trained."""
    return config.train.init_from is not None and not is_torchvision(config.train.init_from)


def find_history(info: WeightsInfo, data: DataSection | None = None, progress: Progress = silent) -> History:
    """Return the record of the images that the weights described by `info` have seen.

    The images are unknown if the weights are not in their run folder. Weights of format 1 recorded no images,
    so these are searched for at the run's own `data.root`, and then in `data`.
    """
    if info.history_file is None:
        return UNKNOWN if info.step else UNTRAINED
    if info.history_file == RunFolder(info.history_file.parent).history:
        history = read_history(info.history_file)
    else:
        metadata = read_metadata(info.history_file)
        history = history_in_old_metadata(metadata)
        if metadata["format_version"] == "1":
            history = _search_for_images(info.history_file, info, history.held_out, data, progress)
    if info.picked:
        return history._replace(trained=merged(history.trained, history.validation), picked=True)
    return history


def _search_for_images(
    weights: Path, info: WeightsInfo, held_out: FileIdentities, data: DataSection | None, progress: Progress
) -> History:
    """Return the most complete history that the datasets on this machine give for weights of format 1."""
    run, checksums = RunFolder.of(weights), set()
    with suppress(UserError):
        if weights == run.weights or weights.parent.name == run.checkpoints.name:
            checksums = set(read_record(run)["data"]["train"].values())
    best, trained_with = UNKNOWN._replace(held_out=held_out), info.config.data
    for root in dict.fromkeys([trained_with.root, data and data.resolved().root]):
        config = info.config.model_copy(update={"data": trained_with.model_copy(update={"root": root})})
        with suppress(UserError):
            split = read_training_split(config, info.classes, progress)
            found = _history_from(split, held_out, checksums, root == trained_with.root, progress)
            if found.complete:
                return found._replace(complete=not starts_from_run(info.config))
            best = max(best, found, key=lambda history: len(history.trained))
    return best


def _history_from(
    split: Split, held_out: FileIdentities, checksums: Collection[int], in_place: bool, progress: Progress
) -> History:
    """Return which images of `split` a run of format 1 trained on, judging by the checksums in run.json.

    If the split is the run's own but has changed, all of it except the holdout counts as trained on.
    """
    records = [record for record in split.records if record.path]
    known = {checksum: record for record in records if (checksum := record_checksum(record)) in checksums}
    held = recognise(records, held_out)
    is_own = in_place or 2 * len(known) > len(checksums) or 2 * len(held) > len(held_out)
    if is_own and len(held) < len(held_out):
        names = {name for name, _ in held_out.values()}
        held = {index for index, record in enumerate(records) if Path(record.path or "").name in names}
    trained = list(known.values())
    if is_own and (not checksums or len(known) < len(checksums)):
        trained = [record for index, record in enumerate(records) if index not in held]
    validation = sign([records[index] for index in sorted(held)])
    return History(
        sign(trained, progress), validation, held_out, split.name, complete=is_own and bool(trained)
    )
