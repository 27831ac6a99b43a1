"""Everything that `anchors` says of a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from frcnn.anchors.clustering import cluster
from frcnn.anchors.fit import fit_anchors, size_advice
from frcnn.anchors.recall import BoxSet
from frcnn.config import Config
from frcnn.config.anchors import Anchors
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.loader.transforms import inference_samples, sample_pixels
from frcnn.data.records import Dataset, Record
from frcnn.explain.anchors import plots as anchor_plots
from frcnn.explain.anchors.audit import audit_anchors
from frcnn.explain.anchors.tables import anchors_yaml, audit_table, cluster_table
from frcnn.utils.errors import UserError

PLOTS = ("shapes.png", "histograms.png", "clusters.png", "on_image.png")
CURVE = (1, 2, 3, 4, 6, 9, 12, 15)


def anchor_report(
    dataset: Dataset, config: Config, k: int, normalised: bool
) -> tuple[dict[str, Any], str, dict[str, Figure]]:
    """The figures in the form of `--json` and as text, and the plots by file name."""
    split = dataset.splits["train"]
    objects = training_box_set(split.records, config)
    fit = fit_anchors(objects, config)
    layouts = {"current": config.anchors} | ({"fitted": fit.anchors} if fit.changed else {})
    audits = {
        name: audit_anchors(objects, anchors, config.anchor_target, dataset.classes, config.seed)
        for name, anchors in layouts.items()
    }
    spaces = {"pixels": objects.shapes, "normalised": objects.shapes / objects.image_sizes}
    ratios = {name: float(np.median(shapes[:, 1] / shapes[:, 0])) for name, shapes in spaces.items()}
    space = "normalised" if normalised else "pixels"
    clusters = {count: cluster(spaces[space], count, config.seed) for count in sorted({*CURVE, k})}
    curve = {count: found.mean_iou for count, found in clusters.items()}
    advice = size_advice(objects, config.input)

    example = _plot_example(split.records, objects, config, layouts)
    drawn = (
        anchor_plots.plot_shapes(objects, layouts),
        anchor_plots.plot_histograms(objects),
        anchor_plots.plot_cluster_curve(curve),
        example,
    )
    plots = {name: plot for name, plot in zip(PLOTS, drawn, strict=True) if isinstance(plot, Figure)}

    figures = {
        "boxes": len(objects.boxes),
        "current": audits["current"],
        "fitted": audits.get("fitted", audits["current"]),
        "changed": fit.changed,
        "yaml": anchors_yaml(fit.anchors),
        "median_ratio": ratios,
        "clusters": {
            "space": space,
            "shapes": clusters[k].shapes.tolist(),
            "mean_iou": curve[k],
            "curve": curve,
        },
        "size_advice": advice,
    }
    tile = config.input.tile
    size = f"input.tile={tile}" if tile else f"input.short_side={config.input.short_side}"
    paragraphs = [
        f"{len(objects.boxes):,} boxes in {split.name}, at {size}. "
        f"The median h/w is {ratios['pixels']:.2f} in pixels, and {ratios['normalised']:.2f} once boxes "
        "are normalised by their image's sides or images are squashed to a square.",
        cluster_table(clusters[k], k, "fractions of the image" if normalised else "pixels at the input size"),
        *(audit_table(f"The {name} anchors", audit) for name, audit in audits.items()),
        advice,
        "Train with `anchors: auto`, or paste this:"
        if fit.changed
        else "The current anchors are as good as a fit:",
        anchors_yaml(fit.anchors),
        example if isinstance(example, str) else None,
    ]
    return figures, "\n\n".join(filter(None, paragraphs)), plots


def _plot_example(
    records: Sequence[Record], objects: BoxSet, config: Config, layouts: Mapping[str, Anchors]
) -> Figure | str:
    """Draws on an image with a typical number of objects, or returns why it could not."""
    images, counts = np.unique(objects.images, return_counts=True)
    samples = inference_samples(records, config.input)
    present = [image for image in images[np.argsort(counts, kind="stable")] if samples[image].record.path]
    if not present:
        return "There are no image files, so the anchors were not drawn on one."
    image = present[len(present) // 2]
    try:
        pixels = sample_pixels(samples[image], record_pixels(samples[image].record)).byte().numpy()
    except UserError as error:
        return f"The anchors were not drawn on an image. {error}"
    return anchor_plots.plot_on_image(pixels, objects.boxes[objects.images == image], layouts)
