"""Label files for `scenes`, as each tool writes them."""

import csv
import io
import json

from tests.helpers import write


def cvat(folder, made):
    images = "".join(
        f'<image name="{name}.png" width="{width}" height="{height}">'
        + "".join(
            f'<box label="{kind}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>' for kind, (a, b, c, d) in objects
        )
        + "</image>"
        for name, ((height, width), objects) in made.items()
    )
    return write(folder / "annotations.xml", f"<annotations>{images}</annotations>")


def labelme(folder, made):
    for name, ((height, width), objects) in made.items():
        shapes = [
            {"label": kind, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for kind, box in objects
        ]
        document = {"shapes": shapes, "imagePath": f"{name}.png", "imageHeight": height, "imageWidth": width}
        write(folder / f"{name}.json", json.dumps(document))


def labelme_xml(folder, made):
    for name, ((height, width), objects) in made.items():
        rows = "".join(
            f"<object><name>{kind}</name><type>bounding_box</type><polygon>"
            f"<pt><x>{a}</x><y>{b}</y></pt><pt><x>{c}</x><y>{d}</y></pt></polygon></object>"
            for kind, (a, b, c, d) in objects
        )
        size = f"<imagesize><nrows>{height}</nrows><ncols>{width}</ncols></imagesize>"
        write(folder / f"{name}.xml", f"<annotation>{size}{rows}</annotation>")


def _per_cent(size, objects):
    down, across = (side / 100 for side in size)
    return [
        {
            "x": a / across,
            "y": b / down,
            "width": (c - a) / across,
            "height": (d - b) / down,
            "rectanglelabels": [kind],
        }
        for kind, (a, b, c, d) in objects
    ]


def labelstudio_task(image, size, objects):
    result = [{"from_name": "label", "value": value} for value in _per_cent(size, objects)]
    return {"annotations": [{"result": result}], "data": {"image": image}}


def labelstudio(folder, made):
    write(
        folder / "project.json",
        json.dumps([labelstudio_task(f"{name}.png", *scene) for name, scene in made.items()]),
    )


def labelstudio_min(folder, made):
    rows = [
        {"image": f"{name}.png", "id": number, "annotation_id": number}
        | ({"label": _per_cent(*scene)} if scene[1] else {})
        for number, (name, scene) in enumerate(made.items(), start=1)
    ]
    write(folder / "project.json", json.dumps(rows))


def _via_images(made, as_regions=list):
    def region(kind, a, b, c, d):
        shape = {"name": "rect", "x": a, "y": b, "width": c - a, "height": d - b}
        return {"shape_attributes": shape, "region_attributes": {"colour": kind}}

    return {
        f"{name}.png9": {
            "filename": f"{name}.png",
            "regions": as_regions(region(kind, *box) for kind, box in objects),
        }
        for name, (_, objects) in made.items()
    }


def via_csv(folder, made):
    rows = [["#filename", "file_size", "region_shape_attributes", "region_attributes"]]
    for image in _via_images(made).values():
        regions = [list(map(json.dumps, region.values())) for region in image["regions"]] or [["{}", "{}"]]
        rows += [[image["filename"], 9, *region] for region in regions]
    csv.writer(text := io.StringIO()).writerows(rows)
    write(folder / "via.csv", text.getvalue())


def tf_csv(folder, made):
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for name, ((height, width), objects) in made.items():
        boxes = [f"{kind},{a},{b},{c},{d}" for kind, (a, b, c, d) in objects] or [",,,,"]
        rows += [f"{name}.png,{width},{height},{box}" for box in boxes]
    write(folder / "labels.csv", "\n".join(rows))


def kitti(folder, made):
    for name, (_, objects) in made.items():
        lines = (
            f"{kind} 0.00 0 -1.57 {a} {b} {c} {d} -1.00 -1.00 -1.00 -1000.00 -1000.00 -1000.00 -10.00\n"
            for kind, (a, b, c, d) in objects
        )
        write(folder / f"{name}.txt", "".join(lines))


def createml(folder, made, file="annotations.json"):
    def row(kind, a, b, c, d):
        return {
            "label": kind,
            "coordinates": {"x": (a + c) / 2, "y": (b + d) / 2, "width": c - a, "height": d - b},
        }

    rows = [
        {"image": f"{name}.png", "annotations": [row(kind, *box) for kind, box in own]}
        for name, (_, own) in made.items()
    ]
    write(folder / file, json.dumps(rows))


def huggingface(folder, made):
    rows = [
        {
            "file_name": f"{name}.png",
            "objects": {
                "bbox": [[a, b, c - a, d - b] for _, (a, b, c, d) in own],
                "category": [kind for kind, _ in own],
            },
        }
        for name, (_, own) in made.items()
    ]
    write(folder / "metadata.jsonl", "\n".join(map(json.dumps, rows)))


EXPORTS = {
    "cvat": cvat,
    "labelme": labelme,
    "labelme_xml": labelme_xml,
    "labelstudio": labelstudio,
    "labelstudio min": labelstudio_min,
    "via": lambda folder, made: write(folder / "via.json", json.dumps(_via_images(made))),
    "via 1": lambda folder, made: write(
        folder / "via.json", json.dumps(_via_images(made, lambda regions: dict(enumerate(regions))))
    ),
    "via project": lambda folder, made: write(
        folder / "via.json", json.dumps({"_via_settings": {}, "_via_img_metadata": _via_images(made)})
    ),
    "via csv": via_csv,
    "csv": tf_csv,
    "kitti": kitti,
    "createml": createml,
    "createml of labelImg": lambda folder, made: [
        createml(folder, {name: scene}, f"{name}.json") for name, scene in made.items()
    ],
    "huggingface": huggingface,
}
