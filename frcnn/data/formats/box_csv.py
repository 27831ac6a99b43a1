"""A CSV file with a box on each row, as TensorFlow's tutorials and keras-retinanet have it."""

import re
from collections.abc import Iterator
from functools import partial

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import flag, number, numbers, read_table
from frcnn.data.discovery.folder import Folder
from frcnn.data.formats.entries import Annotations, Format, Label, SplitSource, files_like, reporting
from frcnn.data.formats.per_dataset import Listed, per_dataset_sources
from frcnn.data.problems import BadFile

# Each column's names, without case, spaces and underscores. The first that a file has is taken.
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
# A table with scores holds a model's detections.
SIGNATURE = re.compile(
    rf"\A(?!.*\b(scores?|conf|confidence)\b)(?:(.*\n){{0,10}}?{HEADER}|{NO_HEADER})", FIRST_ROW.flags
)


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(
        folder, files_like(folder, SIGNATURE, ".csv", ".tsv"), partial(_parse, config.class_attribute)
    )


def _parse(chosen: str | None, path: str, found: Annotations) -> Iterator[Listed]:
    rows = read_table(path, FIRST_ROW)
    header = (
        rows[0][1]
        if re.search(HEADER, " , ".join(rows[0][1]), re.IGNORECASE)
        else ["filename", *CORNERS, "class"]
    )
    titles = [re.sub(r"[\W_]", "", title).lower() for title in header]
    columns = {"class": header.index(chosen)} if chosen is not None and chosen in header else {}
    for key, names in COLUMNS.items():
        places = (titles.index(name) for name in names.split() if name in titles)
        if (place := next((each for each in places if each not in columns.values()), None)) is not None:
            columns.setdefault(key, place)
    if missing := [key for key in ("filename", *CORNERS) if key not in columns]:
        raise BadFile(f"has no column '{missing[0]}' among {', '.join(header)}", "Give the column that name.")
    taken = titles[columns["class"]] if "class" in columns else None
    if (
        taken == "type"
        and chosen is None
        and "name" in titles
        and titles.index("name") != columns["filename"]
    ):
        raise BadFile("has the columns type and name", "Name the class's with data.class_attribute.")
    spare = [title for place, title in enumerate(header) if title and place not in columns.values()]
    if spare and "class" not in columns:
        raise BadFile(f"has the columns {', '.join(spare)}", "Name the class's with data.class_attribute.")

    images: dict[str, Listed] = {}
    for line_number, row in (each for each in rows if each[1] != header):
        with reporting(found.problems, f"{path}, line {line_number}"):
            if any(row[len(header) :]) or 1 < len(row) <= max(columns.values()):
                raise BadFile(
                    f"has {len(row)} values for {len(header)} columns",
                    "Complete the row, and quote any comma.",
                )
            fields = {key: row[place] if place < len(row) else "" for key, place in columns.items()}
            size = [number(fields.get(key) or 0, key) for key in ("height", "width")]
            image = images.setdefault(
                fields["filename"], Listed(fields["filename"], [], size, fields.get("split", ""))
            )
            if any(fields[key] for key in CORNERS):  # a row without a box is a background image
                x1, y1, x2, y2 = numbers(fields, *CORNERS)
                image.labels.append(
                    Label(fields.get("class", ""), (x1, y1, x2, y2), flag(fields.get("difficult")))
                )
                if size == [y2 - y1, x2 - x1]:  # the box's own, and not the image's
                    images[image.written] = image._replace(size=(0, 0))
    yield from images.values()


FORMAT = Format("csv", (".csv", ".tsv"), SIGNATURE, find_sources)
