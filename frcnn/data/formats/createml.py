"""Apple's Create ML: a JSON list of images, whose boxes are given by their centres."""

import re
from collections.abc import Iterator

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import numbers, read_json
from frcnn.data.discovery.folder import Folder
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, reporting
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.shapes import centred, class_text
from frcnn.data.formats.sources import files_like

SIGNATURE = re.compile(r'\A\s*\[.*?"coordinates"\s*:\s*\{\s*"(x|y|width|height)"', re.DOTALL)
# This also matches the file that labelImg writes for an image without objects.
ANY_FILE = re.compile(
    rf'{SIGNATURE.pattern}|\A\s*\[\s*\{{\s*"image(filename)?"[^{{}}]*"annotations?"\s*:\s*\[\s*\]', re.DOTALL
)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(folder, files_like(folder, ANY_FILE, ".json"), _parse)


def _parse(path: str, found: Annotations) -> Iterator[ListedImage]:
    for index, row in enumerate(read_json(path), start=1):
        with reporting(found.problems, f"{path}, entry {index}"):
            labels = [
                Label(
                    class_text(each["label"]),
                    centred(*numbers(each["coordinates"], "x", "y", "width", "height")),
                )
                for each in row["annotation" if "annotation" in row else "annotations"] or ()
            ]
            key = next(
                (key for key in ("imagefilename", "imageFilename", "imageName", "path") if key in row),
                "image",
            )
            yield ListedImage(str(row[key]), labels)


FORMAT = Format("createml", (".json",), SIGNATURE, find_sources)
