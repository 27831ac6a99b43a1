"""Which images a weights file trained on, also where it is too old to say."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from frcnn.config import Config
from frcnn.config.data import DataSection
from frcnn.data.dataset import read_training_split
from frcnn.data.records import Split
from frcnn.data.splits.history import UNKNOWN, UNTRAINED, History
from frcnn.data.splits.holdout import recognise, record_checksum
from frcnn.data.splits.signatures import sign
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress, silent
from frcnn.weights.file import WeightsInfo, is_torchvision, read_info
from frcnn.weights.migrations import read_record
from frcnn.weights.run_folder import RunFolder, find_weights


def inherited_history(config: Config, progress: Progress = silent) -> History:
    """That of `train.init_from`."""
    if not starts_from_run(config):
        return UNTRAINED
    weights = find_weights(config.train.init_from)
    return history_of(weights, read_info(weights), config.data, progress)


def starts_from_run(config: Config) -> bool:
    return config.train.init_from is not None and not is_torchvision(config.train.init_from)


def history_of(weights: Path, info: WeightsInfo, now: DataSection | None, progress: Progress) -> History:
    """Format 1 recorded no images, so they are looked for where the run read them, then as `now` says."""
    if info.history.complete or len(info.history.trained):
        return info.history
    run, checksums = RunFolder.of(weights), set()
    with suppress(UserError):
        if weights == run.weights or weights.parent.name == run.checkpoints.name:
            checksums = set(read_record(run, False)["data"]["train"].values())
    best = UNKNOWN
    for place in dict.fromkeys([info.config.data.root, now and now.resolved().root]):
        data = info.config.data.model_copy(update={"root": place})
        with suppress(UserError):
            split = read_training_split(info.config.model_copy(update={"data": data}), info.classes, progress)
            found = _recovered(split, info, checksums, place == info.config.data.root, progress)
            if found.complete:
                return found._replace(complete=not starts_from_run(info.config))
            best = max(best, found, key=lambda history: len(history.trained))
    return best


def _recovered(
    split: Split, info: WeightsInfo, checksums: Collection[int], in_place: bool, progress: Progress
) -> History:
    """Where the run's own dataset has changed, all of it that was not held out counts as trained on."""
    records = [record for record in split.records if record.path]
    known = {checksum: record for record in records if (checksum := record_checksum(record)) in checksums}
    held_out = recognise(records, info.held_out)
    is_own = in_place or 2 * len(known) > len(checksums) or 2 * len(held_out) > len(info.held_out)
    if is_own and len(held_out) < len(info.held_out):
        names = {name for name, _ in info.held_out.values()}
        held_out = {index for index, record in enumerate(records) if Path(record.path or "").name in names}
    trained = list(known.values())
    if is_own and (not checksums or len(known) < len(checksums)):
        trained = [record for index, record in enumerate(records) if index not in held_out]
    held = [records[index] for index in sorted(held_out)]
    return History(sign(trained, progress), sign(held), split.name, complete=is_own and bool(trained))
