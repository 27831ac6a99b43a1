"""From images to a dataset of detections, for a labelling tool to import."""

import filecmp
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.data.discovery.folder import fold
from frcnn.data.formats.entries import Format, Prelabelled
from frcnn.data.formats.table import FORMATS
from frcnn.data.images.decoding import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.ranking import USUAL_THRESHOLD, rank_images, ranking_csv
from frcnn.predict.stream import detect_files, threads_for
from frcnn.structures.instances import Instances
from frcnn.utils.atomic import atomically
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import PRELABEL, RANKING, Outputs, numbered, written_by
from frcnn.utils.progress import Progress
from frcnn.utils.text import CONTROL_CODES, printable

log = logging.getLogger(__name__)


class Target(NamedTuple):
    format: Format
    folder: Path
    outputs: Outputs
    classes: list[str]


def claim_dataset(
    format_name: str, folder: Path, inputs: Sequence[Path], files: Mapping[Path, Path], classes: Sequence[str]
) -> Target:
    """Refuses before the work if a file for the whole dataset, such as its class list, is the user's."""
    chosen = FORMATS.get(re.sub(r"[\s_-]", "", format_name).lower())
    if chosen is None or chosen.write is None:
        choices = ", ".join(each.name for each in FORMATS.values() if each.write)
        raise UserError(f"--format is one of {choices}, and not '{format_name}'.")
    if video := next((file for file in files if file.suffix.lower() in VIDEO_SUFFIXES), None):
        if all(file.suffix.lower() in VIDEO_SUFFIXES for file in files):
            raise UserError(
                f"--format labels images, and {video} is a video. Save its frames as images first."
            )
        log.warning("--format labels images, so videos such as %s are left out.", video)
    inside = [file for file in files if file.parent.resolve().is_relative_to(folder.resolve())]
    if any(
        not file.parent.resolve().is_relative_to((folder / chosen.image_folder).resolve()) for file in inside
    ):
        raise UserError(
            f"{folder} holds the images, and {chosen.name} has them in {folder / chosen.image_folder}. "
            "Move them there, or choose another --out."
        )
    # A later model may replace what is uncorrected, but other classes would change what a kept label means.
    names = [printable(each).replace("\n", " ") for each in classes]
    outputs = Outputs(PRELABEL, [*inputs, chosen.name, ascii(names)])
    shared = [name for name, text in chosen.write([], names) if not _holds(folder / name, text)]
    outputs.claim_folder(folder, [*shared, RANKING])
    return Target(chosen, folder, outputs, names)


def write_prelabels(
    opened: Opened[AnyEngine],
    target: Target,
    inputs: Sequence[Path],
    files: Mapping[Path, Path],
    threshold: float | None,
    progress: Progress,
) -> int:
    """Returns how many files could not be read."""
    (chosen, folder, outputs, classes), engine = target, opened.engine
    assert chosen.write is not None
    why = (
        "as asked"
        if threshold is not None
        else "the run's best by F1"
        if opened.info.threshold
        else "as the run records none"
    )
    threshold = opened.info.threshold or USUAL_THRESHOLD if threshold is None else threshold
    why += ", for a class without a threshold of its own" * bool(engine.config.detection.class_thresholds)

    wanted = {file: name for file, name in files.items() if file.suffix.lower() not in VIDEO_SUFFIXES}
    results: dict[Path, Instances] = {}
    images: dict[Path, Prelabelled] = {}
    taken: set[str] = set()
    outputs.write(folder / RANKING, ranking_csv([]))  # first, so that no dataset takes the copies for its own
    seen_files = detect_files(engine, list(wanted), threads_for(engine, list(wanted)), progress)
    outcomes = zip(wanted.items(), seen_files, strict=True)
    for done, ((file, relative), seen) in enumerate(outcomes, start=1):
        try:
            if isinstance(seen, UserError):
                raise seen
            pixels, results[file] = seen
            found = opened.kept(results[file], threshold)
            objects = [
                (classes[label], (round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2)), round(score, 4))
                for (x1, y1, x2, y2), score, label in zip(
                    found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
                )
                if min(x2 - x1, y2 - y1) > 1.02
            ]
            placed = _place(file, relative, folder / chosen.image_folder, taken)
            images[file] = Prelabelled(placed, pixels.shape[0], pixels.shape[1], objects)
        except UserError as error:
            log.warning("%s", error)
        progress("Predicting", done, len(wanted))
    if not images:
        return len(wanted)

    shared = dict(chosen.write([], classes))
    own_file = {
        name: file
        for file, image in images.items()
        for name, _ in chosen.write([image], classes)
        if name not in shared
    }
    # Unlike in `may_write`, an empty file is a label too: it says that the image has no objects.
    places = {(folder / name).parent for name in own_file}
    ours = {place / name for place in places for name, same in written_by(PRELABEL, place).items() if same}
    kept = {name for name in own_file if os.path.lexists(folder / name) and folder / name not in ours}
    ranking = rank_images(results, inputs, opened.info, progress, [own_file[name] for name in kept])
    outputs.write(folder / RANKING, ranking_csv(ranking))
    for name, text in chosen.write([images[each.file] for each in ranking], classes):
        if name not in kept and not (name in shared and _holds(folder / name, text)):
            outputs.write(folder / name, text)
    if kept:
        log.warning(
            "%d label files, such as %s, are yours or were corrected, and stay.", len(kept), min(kept)
        )
    log.info(
        "Images: %d. Boxes: %d, from a score of %.3g (%s). The %s dataset is %s\n"
        "%s lists the images that are most worth labelling first.",
        *(len(images), sum(len(image.objects) for image in images.values()), threshold, why),
        *(chosen.name, folder, RANKING),
    )
    return len(wanted) - len(images)


def _place(file: Path, name: Path, home: Path, taken: set[str]) -> str:
    """Copies an image into `home`, unless it is there. No two share a stem, as their labels would."""
    if file.parent.resolve().is_relative_to(home.resolve()):
        name = file.parent.resolve().relative_to(home.resolve()) / file.name
    safe = CONTROL_CODES.sub("_", name.as_posix()).replace("\\", "_") + ".jpg" * (
        file.suffix.lower() not in IMAGE_SUFFIXES
    )
    for path in numbered(home / safe):
        is_free = fold(str(path.with_suffix(""))) not in taken and fold(path.stem) not in (
            "classes",
            "labels",
        )
        if is_free and (not path.exists() or filecmp.cmp(path, file, shallow=False)):
            break
    taken.add(fold(str(path.with_suffix(""))))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as scratch:
            shutil.copyfile(file, scratch)
    return path.relative_to(home).as_posix()


def _holds(file: Path, text: str) -> bool:
    """Also as an editor saves it again."""
    return file.is_file() and file.read_text("utf-8-sig", "replace").strip() == text.strip()
