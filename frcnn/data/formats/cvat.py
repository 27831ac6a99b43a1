"""CVAT's XML: "CVAT for images" of a job, a task or a project, and "CVAT for video" of a job or a task."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from lxml import etree

from frcnn.config.data import DataSection
from frcnn.data.discovery.files import (
    flag,
    number,
    numbers,
    read_xml,
    recorded_size,
    text_of,
)
from frcnn.data.discovery.folder import Folder, stem
from frcnn.data.formats.entries import (
    Annotations,
    Format,
    Label,
    SplitSource,
    reporting,
)
from frcnn.data.formats.masks import mask_from_runs
from frcnn.data.formats.per_dataset import ListedImage, per_dataset_sources
from frcnn.data.formats.shapes import around, ellipse, join_parts, line_or_point, rectangle, with_shape
from frcnn.data.formats.sources import files_like
from frcnn.data.problems import BadFile
from frcnn.structures.geometry import GeometricTransform
from frcnn.utils.errors import UserError

# A large project's list of tasks can push the first image past the start of the file, so <meta> counts too.
SIGNATURE = re.compile(r"<annotations[\s>].*?(<image\s[^>]*name=|<track\s|<meta>)", re.DOTALL)
NO_BOXES = ("tag", "polyline", "points", "skeleton")
MAX_XML_BYTES = 1 << 30
MAX_FRAMES = 1_000_000
EXPORT_IMAGES = 'Export it again as "CVAT for images", with "Save images" turned on.'


def find_sources(folder: Folder, config: DataSection) -> list[SplitSource]:
    return per_dataset_sources(folder, files_like(folder, SIGNATURE, ".xml"), partial(_parse, folder))


def _parse(folder: Folder, path: str, found: Annotations) -> Iterator[ListedImage]:
    root = read_xml(path, MAX_XML_BYTES)
    declared = (
        each for each in root.iterfind("meta/*/labels/label") if text_of(each.find("type")) not in NO_BOXES
    )
    names = dict.fromkeys(filter(None, (text_of(each.find("name")) for each in declared)))
    found.declare(path, dict(enumerate(names, start=1)), ())
    if root.find("track") is not None and root.find("image") is None:
        yield from _video_frames(folder, path, root, found)
    subsets = {image.get("subset") for image in root.iterfind("image")}
    for image in root.iterfind("image"):
        with reporting(found.problems, place := f"{path}, line {image.sourceline}"):
            drawn = [(_label(each, each), _group(each)) for each in _visible(image)]
            size = recorded_size(image.get("height"), image.get("width"))
            subset = image.get("subset", "") if len(subsets) > 1 else ""  # each subset has its own folder
            written = f"{subset}/" * bool(subset) + image.attrib["name"]
            yield ListedImage(written, join_parts(drawn, place, found.problems), size, subset)


def _video_frames(
    folder: Folder, path: str, root: etree._Element, found: Annotations
) -> Iterator[ListedImage]:
    """Yield every frame of a video with the shapes of its tracks. CVAT names a frame `frame_000012`."""
    if not folder.images:
        raise UserError(
            f'{path} is "CVAT for video", but the frames are not there as images. {EXPORT_IMAGES}'
        )
    if root.find("meta/project") is not None:
        raise BadFile('is "CVAT for video" of a whole project, which cannot be read', EXPORT_IMAGES)
    step = re.search(r"step=(\d+)", text_of(root.find("meta/*/frame_filter")))
    stride = max(1, int(step[1])) if step else 1
    drawn = defaultdict(list)
    for track in root.iterfind("track"):
        for before, after in pairwise(track.iterchildren(etree.Element)):
            if int(after.attrib["frame"]) - int(before.attrib["frame"]) > stride and not flag(
                before.get("outside")
            ):
                raise BadFile("has a track that lists only its key frames", EXPORT_IMAGES)
        for element in _visible(track):
            drawn[int(element.attrib["frame"])].append((_label(element, track), _group(track)))

    first, last = (int(text_of(root.find(f"meta/*/{end}_frame")) or 0) for end in ("start", "stop"))
    if len(every := range(first, last + 1, stride)) > MAX_FRAMES:
        raise BadFile(f"has more than {MAX_FRAMES:,} frames", "Export it in several parts.")
    names = {frame: f"frame_{frame:06}.PNG" for frame in sorted({*every, *drawn})}
    if not any(map(folder.images_named, map(stem, names.values()))):
        raise BadFile(f'is "CVAT for video", but no image is named like {min(names.values())}', EXPORT_IMAGES)
    size = recorded_size(*(text_of(root.find(f"meta//original_size/{side}")) for side in ("height", "width")))
    for frame, name in names.items():
        yield ListedImage(name, join_parts(drawn[frame], f"{path}, frame {frame}", found.problems), size)


def _visible(owner: etree._Element) -> list[etree._Element]:
    """Return the shapes of an image or a track, except those marked as outside the frame."""
    return [each for each in owner.iterchildren(etree.Element) if not flag(each.get("outside"))]


def _group(element: etree._Element) -> str | None:
    return None if element.get("group_id") in (None, "", "0") else element.get("group_id")


def _label(element: etree._Element, owner: etree._Element) -> Label:
    """Return the label of a shape. `owner` has its class, and is the shape itself or the shape's track."""
    fields = dict(element.attrib)
    name, degrees = owner.attrib["label"].strip(), number(fields.get("rotation") or 0, "rotation")
    match element.tag:
        case "box":
            return rectangle(name, numbers(fields, "xtl", "ytl", "xbr", "ybr"), degrees)
        case "ellipse":
            x, y, radius_x, radius_y = numbers(fields, "cx", "cy", "rx", "ry")
            return ellipse(name, x, y, radius_x, radius_y, degrees)
        case "polygon":
            return around(name, (point.split(",") for point in fields["points"].split(";") if point.strip()))
        case "cuboid":
            return around(
                name, [(fields[key], fields[f"y{key[1:]}"]) for key in fields if key[0] == "x"], "cuboid"
            )
        case "mask":
            x, y, width, height = numbers(fields, "left", "top", "width", "height")
            # The runs go row by row within the box, so they are COCO's runs for the transposed mask.
            placement = GeometricTransform(swap_axes=True, offset=(x, y))
            read = partial(mask_from_runs, fields.get("rle", "").split(","), (width, height), placement)
            return with_shape(Label(name, (x, y, x + width, y + height), kind="mask"), read)
    return line_or_point(name, element.tag)


FORMAT = Format("cvat", (".xml",), SIGNATURE, find_sources)
