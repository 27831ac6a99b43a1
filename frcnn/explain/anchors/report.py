"""Building the output of `frcnn anchors`: its figures, its text and its plots."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from frcnn.anchors.clustering import cluster
from frcnn.anchors.fit import fit_anchors, size_advice
from frcnn.anchors.recall import BoxSet
from frcnn.config import Config
from frcnn.config.anchors import Anchors
from frcnn.data.images.reduced import read_resized
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.loader.transforms import inference_samples
from frcnn.data.records import Dataset, Record
from frcnn.explain.anchors import plots as anchor_plots
from frcnn.explain.anchors.audit import audit_anchors
from frcnn.explain.anchors.tables import anchors_yaml, audit_table, cluster_table, summary_table
from frcnn.utils.errors import UserError

log = logging.getLogger(__name__)
PLOTS = ("shapes.png", "histograms.png", "clusters.png", "on_image.png")
CURVE = (1, 2, 3, 4, 6, 9, 12, 15)  # the numbers of clusters that are plotted


def anchor_report(
    dataset: Dataset, config: Config, k: int, normalised: bool
) -> tuple[dict[str, Any], str, dict[str, Figure]]:
    """Return the figures in the form of `--json`, a short summary, and the plots by file name.

    The full tables are logged at the debug level. The boxes are clustered into `k` shapes, which are
    fractions of the image's size if `normalised` is set.
    """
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
    unit = "fractions of the image" if normalised else "pixels at the input size"
    log.debug("%s", cluster_table(clusters[k], k, unit))
    for name, audit in audits.items():
        log.debug("%s", audit_table(f"The {name} anchors", audit))
    lines = [
        f"{len(objects.boxes):,} boxes in {split.name}, at {size}. The median height / width is "
        f"{ratios['pixels']:.2f}, or {ratios['normalised']:.2f} if images are resized to a square.",
        f"k-means with k = {k} fits the boxes with a mean IoU of {curve[k]:.3f}. "
        "Add --verbose to see the clusters, and the recall by class and size.",
        summary_table(audits),
        advice,
        "To use the fitted anchors, train with anchors=auto, or paste this into your config:"
        if fit.changed
        else "The current anchors are as good as fitted ones:",
        anchors_yaml(fit.anchors),
        example if isinstance(example, str) else None,
    ]
    return figures, "\n".join(filter(None, lines)), plots


def _plot_example(
    records: Sequence[Record], objects: BoxSet, config: Config, layouts: Mapping[str, Anchors]
) -> Figure | str:
    """Draw the anchors on an image with a typical number of objects, or return why that is impossible."""
    images, counts = np.unique(objects.images, return_counts=True)
    samples = inference_samples(records, config.input)
    present = [image for image in images[np.argsort(counts, kind="stable")] if samples[image].record.path]
    if not present:
        return "There are no image files, so the anchors were not drawn on an image."
    image = present[len(present) // 2]
    try:
        pixels = read_resized(samples[image].record, samples[image].size, samples[image].window)
    except UserError as error:
        return f"The anchors were not drawn on an image. {error}"
    return anchor_plots.plot_on_image(pixels, objects.boxes[objects.images == image], layouts)
