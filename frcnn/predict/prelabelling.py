"""Writing pre-labels: a model's detections as a dataset, which a person corrects in a labelling tool."""

import filecmp
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from frcnn.data.discovery.folder import fold
from frcnn.data.images.decoding import IMAGE_SUFFIXES
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.label_writers import WRITERS, Files, Prelabels
from frcnn.predict.media import Media
from frcnn.predict.ranking import RankedImage, by_uncertainty, rank_images, ranking_csv, to_candidate
from frcnn.predict.regions import Prelabelled, to_regions
from frcnn.predict.stream import detect_files, threads_for
from frcnn.utils.atomic import atomically
from frcnn.utils.errors import UserError
from frcnn.utils.ledger import LEDGER, LEDGER_LOCK
from frcnn.utils.outputs import PRELABEL, RANKING, Outputs, numbered, written_by
from frcnn.utils.progress import Progress
from frcnn.utils.text import CONTROL_CODES, printable

log = logging.getLogger(__name__)
PARTIAL = "partial"  # the subfolder for the dataset of an interrupted call
SCRATCH = ".frcnn-frames-"  # starts the name of the hidden folder in which the frames of videos wait
RESERVED_STEMS = ("classes", "labels")  # the label file of an image with such a name would be a class list


class Destination(NamedTuple):
    """Where and how a dataset of pre-labels is written."""

    format: str
    folder: Path
    outputs: Outputs
    classes: list[str]
    task: str

    @property
    def image_folder(self) -> Path:
        return self.folder / WRITERS[self.format].image_folder

    def label_files(self, images: Sequence[Prelabelled]) -> Files:
        """Yield the relative path and the text of each label file for a dataset of `images`."""
        return WRITERS[self.format].files(Prelabels(images, self.classes, self.task))


def claim_dataset(
    format_name: str,
    folder: Path,
    inputs: Sequence[Path | str],
    media: Sequence[Media],
    opened: Opened[AnyEngine],
) -> Destination:
    """Check, before any work, that the pre-labels can be written to `folder` without losing a user's file."""
    chosen, task = re.sub(r"[\s_-]", "", format_name).lower(), opened.engine.config.task
    if chosen not in WRITERS:
        raise UserError(f"--format must be one of {', '.join(WRITERS)}, not '{format_name}'.")
    if task not in WRITERS[chosen].tasks:
        log.warning(
            "The %s format cannot hold the shapes of task=%s, so each becomes the box around it. "
            "These formats keep them: %s.",
            *(chosen, task, ", ".join(name for name, writer in WRITERS.items() if task in writer.tasks)),
        )
    image_folder, images = (
        folder / WRITERS[chosen].image_folder,
        [each.path for each in media if not each.is_video],
    )
    if any(_is_inside(image, folder) and not _is_inside(image, image_folder) for image in images):
        raise UserError(
            f"{folder} holds input images, but the {chosen} format needs them in {image_folder}. "
            "Move them there, or choose another --out."
        )
    # The weights are not among the inputs, so that a later model may replace uncorrected labels. The classes
    # are, because other classes would change the meaning of the labels that are kept.
    names = [printable(each).replace("\n", " ") for each in opened.info.classes]
    destination = Destination(chosen, folder, Outputs(PRELABEL, [*inputs, chosen, ascii(names)]), names, task)
    shared = [name for name, text in destination.label_files([]) if not _has_text(folder / name, text)]
    destination.outputs.claim_folder(folder, [*shared, RANKING])
    return destination


@contextmanager
def scratch_folder(destination: Destination) -> Iterator[Path]:
    """Yield a folder for the frames of videos. It lies on the dataset's disk, and is removed afterwards."""
    destination.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=destination.folder) as folder:
        yield Path(folder).absolute()


def write_prelabels(
    opened: Opened[AnyEngine],
    destination: Destination,
    inputs: Sequence[Path],
    files: Sequence[Media],
    threshold: float | None,
    progress: Progress,
) -> int:
    """Detect objects in the image `files`, and write the dataset. Return how many could not be read.

    Nothing is written until every image is done. After an interruption, the images that are done become a
    dataset of their own in the subfolder `partial`.
    """
    # When a video lies in the dataset's own folder, a second call finds the saved frames among its inputs.
    given = {file.path.resolve() for file in files}
    files = [
        file
        for file in files
        if not (_is_frame(file.path) and _was_saved(file, destination.image_folder, given))
    ]
    paths = [file.path for file in files]
    min_score = opened.threshold if threshold is None else threshold
    candidates = {}
    images: dict[Path, Prelabelled] = {}
    try:
        outcomes = detect_files(opened.engine, paths, threads_for(opened.engine, paths), progress)
        for done, (file, outcome) in enumerate(zip(files, outcomes, strict=True), start=1):
            if isinstance(outcome, UserError):
                log.warning("%s", outcome)
            else:
                candidates[file.path] = to_candidate(file.path, outcome, opened.threshold)
                kept = opened.apply_class_thresholds(outcome.detections, default=min_score)
                height, width = outcome.pixels.shape[:2]
                regions = to_regions(kept, destination.classes, (height, width))
                images[file.path] = Prelabelled(file.name.as_posix(), height, width, regions)
            progress("Predicting", done, len(files))
        if not images:
            return len(files)
        placed = _with_final_names(images, destination)
        corrected = _corrected_label_files(placed, destination)
        ranking = rank_images(
            [candidates[path] for path in placed], inputs, opened, progress, corrected.values()
        )
    except BaseException:
        if images:
            ranking = [each.row for each in by_uncertainty([candidates[path] for path in images])]
            _write_partial_dataset(destination, images, ranking, len(files))
        raise

    _write_dataset(destination, placed, ranking, keep=corrected)
    _remove_partial_datasets(destination.folder)
    if corrected:
        log.warning(
            "Label files kept because you wrote or edited them: %d, such as %s.",
            len(corrected),
            min(corrected),
        )
    objects = sum(len(image.regions) for image in placed.values())
    log.info("Images: %d. Objects: %d, with %s.", len(placed), objects, opened.describe_threshold(threshold))
    log.info("%s lists the images in the order in which to label them.", RANKING)
    log.info("The %s dataset is in %s", destination.format, destination.folder)
    return len(files) - len(images)


def _write_dataset(
    destination: Destination,
    images: Mapping[Path, Prelabelled],
    ranking: Sequence[RankedImage],
    keep: Mapping[str, Path],
) -> None:
    """Write the ranking and all label files except those in `keep`, and copy the images."""
    folder, image_folder = destination.folder, destination.image_folder.relative_to(destination.folder)
    # The ranking comes first, because it marks the folder as pre-labels. It names the copies of the images,
    # so that the folder can be shared without the paths of the originals.
    rows = [each._replace(file=image_folder / images[each.file].name) for each in ranking]
    destination.outputs.write(folder / RANKING, ranking_csv(rows))
    shared = dict(destination.label_files([]))
    for name, text in destination.label_files([images[each.file] for each in ranking]):
        if name not in keep and not (name in shared and _has_text(folder / name, text)):
            destination.outputs.write(folder / name, text)
    for source, image in images.items():
        if not (copy := folder / image_folder / image.name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with atomically(copy) as scratch:
                (shutil.move if _is_frame(source) else shutil.copyfile)(source, scratch)


def _write_partial_dataset(
    destination: Destination, images: Mapping[Path, Prelabelled], ranking: Sequence[RankedImage], total: int
) -> None:
    folder = next(path for path in numbered(destination.folder / PARTIAL) if not os.path.lexists(path))
    log.warning("Only %d of the %d images were done. Their pre-labels are in %s", len(images), total, folder)
    partial = destination._replace(folder=folder)
    _write_dataset(partial, _with_final_names(images, partial), ranking, keep={})


def _remove_partial_datasets(finished: Path) -> None:
    """Remove each partial dataset that the `finished` one makes needless, unless the user has changed it."""
    for folder in finished.glob(f"{PARTIAL}*"):
        if folder.is_symlink() or RANKING not in written_by(PRELABEL, folder):
            continue
        files = {
            each for each in folder.rglob("*") if not each.is_dir() and each.name not in (LEDGER, LEDGER_LOCK)
        }
        others = {file: finished / file.relative_to(folder) for file in files - _unedited(files)}
        if all(twin.is_file() and filecmp.cmp(file, twin, shallow=False) for file, twin in others.items()):
            shutil.rmtree(folder)


def _with_final_names(
    images: Mapping[Path, Prelabelled], destination: Destination
) -> dict[Path, Prelabelled]:
    """Return the images with the names that they get in the dataset's image folder.

    An image that is already in that folder keeps its name. Two images never get the same stem, because they
    would then share a label file.
    """
    image_folder = destination.image_folder
    placed: dict[Path, Prelabelled] = {}
    taken: set[str] = set()
    for source, image in images.items():
        name = image.name
        if _is_inside(source, image_folder) and not _is_frame(source):
            name = (source.parent.resolve().relative_to(image_folder.resolve()) / source.name).as_posix()
        name = CONTROL_CODES.sub("_", name).replace("\\", "_")
        name += "" if source.suffix.lower() in IMAGE_SUFFIXES else ".jpg"
        for path in numbered(image_folder / name):
            stem = fold(str(path.with_suffix("")))
            is_free = stem not in taken and fold(path.stem) not in RESERVED_STEMS
            if is_free and (not path.exists() or filecmp.cmp(path, source, shallow=False)):
                break
        taken.add(stem)
        placed[source] = image._replace(name=path.relative_to(image_folder).as_posix())
    return placed


def _corrected_label_files(images: Mapping[Path, Prelabelled], destination: Destination) -> dict[str, Path]:
    """Map the name of each label file that the user wrote or edited to the path of its image.

    Files that cover the whole dataset are left out. An empty file counts as edited, because it says that the
    image has no objects.
    """
    shared = dict(destination.label_files([]))
    existing = {
        name: source
        for source, image in images.items()
        for name, _ in destination.label_files([image])
        if name not in shared and os.path.lexists(destination.folder / name)
    }
    unedited = _unedited({destination.folder / name for name in existing})
    return {name: source for name, source in existing.items() if destination.folder / name not in unedited}


def _unedited(files: set[Path]) -> set[Path]:
    """Return those of `files` that are still as `predict --format` wrote them."""
    folders = {file.parent for file in files}
    return files & {
        each / name for each in folders for name, same in written_by(PRELABEL, each).items() if same
    }


def _is_frame(file: Path) -> bool:
    return file.parent.parent.name.startswith(SCRATCH)


def _was_saved(frame: Media, image_folder: Path, inputs: set[Path]) -> bool:
    saved = (image_folder / frame.name).resolve()
    return saved in inputs and filecmp.cmp(frame.path, saved, shallow=False)


def _is_inside(file: Path, folder: Path) -> bool:
    return file.parent.resolve().is_relative_to(folder.resolve())


def _has_text(file: Path, text: str) -> bool:
    """Return whether `file` holds `text`, apart from what an editor changes when it saves the file again."""
    return file.is_file() and file.read_text("utf-8-sig", "replace").strip() == text.strip()
