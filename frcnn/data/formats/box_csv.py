"""CSV files with one box on each row, as TensorFlow's tutorials and keras-retinanet use."""

import re
from collections.abc import Iterator
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import flag, numbers, read_table, recorded_size
from frcnn.data.discovery.folder import Folder
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, reporting
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.sources import files_like
from frcnn.data.problems import BadFile

# The titles that each column may have, ignoring case and punctuation. The first that a file has is used.
COLUMNS = {
    "filename": "filename imagepath imagename filepath path image file img imgname frame imageid name id",
    "class": "class classname label labelname category categoryname labels type name classid categoryid",
    **{
        f"{axis}{end}": f"{axis}{end} {axis}{digit}"
        for end, digit in (("min", 1), ("max", 2))
        for axis in "xy"
    },
    "height": "height imageheight imgheight",
    "width": "width imagewidth imgwidth",
    "difficult": "difficult",
    "split": "split subset set",
}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
HEADER = r"^(?=.*\bx[ _-]?(min|1)\b)(?=.*\by[ _-]?(max|2)\b)"
NO_HEADER = (
    r"\A[^,\n]+\.(jpe?g|png|bmp|webp|tiff?)\"?(,[-\d.]*){4},[^,\n]*$"  # path, the corners and the class
)
FIRST_ROW = re.compile(f"{HEADER}|{NO_HEADER}", re.IGNORECASE | re.MULTILINE)
# A table with a score column holds a model's detections, so it is not read as labels.
SIGNATURE = re.compile(
    rf"\A(?!.*\b(scores?|conf|confidence)\b)(?:(.*\n){{0,10}}?{HEADER}|{NO_HEADER})", FIRST_ROW.flags
)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(
        folder, files_like(folder, SIGNATURE, ".csv", ".tsv"), partial(_parse, config.class_attribute)
    )


def _find_columns(header: list[str], class_column: str | None) -> dict[str, int]:
    """Return the position of each key of `COLUMNS` that the header has. The user may give `class_column`."""
    titles = [re.sub(r"[\W_]", "", title).lower() for title in header]
    columns = {"class": header.index(class_column)} if class_column and class_column in header else {}
    for key, names in COLUMNS.items():
        places = (titles.index(name) for name in names.split() if name in titles)
        if (place := next((each for each in places if each not in columns.values()), None)) is not None:
            columns.setdefault(key, place)
    if missing := [key for key in ("filename", *CORNERS) if key not in columns]:
        raise BadFile(f"has no column '{missing[0]}' among {', '.join(header)}", "Give the column that name.")
    spare = [place for place, title in enumerate(header) if title and place not in columns.values()]
    fix = "Set data.class_attribute to the column that holds the class."
    if "class" not in columns:
        if spare:
            raise BadFile(f"has the columns {', '.join(header[place] for place in spare)}", fix)
    elif (
        class_column is None
        and titles[columns["class"]] == "type"
        and any(titles[i] == "name" for i in spare)
    ):
        raise BadFile("has the columns type and name", fix)
    return columns


def _parse(class_column: str | None, path: str, found: Annotations) -> Iterator[ListedImage]:
    rows = read_table(path, FIRST_ROW)
    has_header = re.search(HEADER, " , ".join(rows[0][1]), re.IGNORECASE)
    header = rows[0][1] if has_header else ["filename", *CORNERS, "class"]
    columns = _find_columns(header, class_column)
    images: dict[str, ListedImage] = {}
    for line_number, row in (each for each in rows if each[1] != header):
        with reporting(found.problems, f"{path}, line {line_number}"):
            if any(row[len(header) :]) or 1 < len(row) <= max(columns.values()):
                raise BadFile(
                    f"has {len(row)} values for {len(header)} columns",
                    "Complete the row, and quote any comma.",
                )
            fields = {key: row[place] if place < len(row) else "" for key, place in columns.items()}
            size = recorded_size(fields.get("height"), fields.get("width"))
            image = images.setdefault(
                fields["filename"], ListedImage(fields["filename"], [], size, fields.get("split", ""))
            )
            if any(fields[key] for key in CORNERS):  # a row without a box is a background image
                x1, y1, x2, y2 = numbers(fields, *CORNERS)
                image.labels.append(
                    Label(fields.get("class", ""), (x1, y1, x2, y2), flag(fields.get("difficult")))
                )
                if size == (round(y2 - y1), round(x2 - x1)):  # the size columns are the box's
                    images[image.written] = image._replace(size=None)
    yield from images.values()


FORMAT = Format("csv", (".csv", ".tsv"), SIGNATURE, find_sources)
