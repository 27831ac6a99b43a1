"""Pictures of a dataset's boxes and of the anchors that should match them."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, NullFormatter

from frcnn.anchors.grid import grid_for_image
from frcnn.anchors.recall import BoxSet
from frcnn.config.anchors import Anchors
from frcnn.evaluation.results import overlaps
from frcnn.predict.drawing import spread

COLORS = {"current": "#d95f02", "fitted": "#1b9e77", "boxes": "#4c72b0"}
MAX_POINTS, MAX_DRAWN = 8000, 25


def plot_shapes(objects: BoxSet, layouts: Mapping[str, Anchors]) -> Figure:
    """Plot the width and height of the boxes, and of each set of anchors in `layouts`."""
    figure = Figure((7.5, 6.5), layout="constrained")
    axes = figure.add_subplot(title="Box and anchor sizes. Each anchor is labelled with its stride.")
    points = objects.shapes[spread(len(objects.boxes), MAX_POINTS)]
    alpha = min(0.6, 12 / len(points) ** 0.5)
    axes.scatter(
        points[:, 0], points[:, 1], s=8, color=COLORS["boxes"], alpha=alpha, linewidths=0, label="boxes"
    )
    for (name, anchors), marker in zip(layouts.items(), "so", strict=False):
        placed = [
            (s, shape)
            for s, shapes in zip(anchors.strides, anchors.level_shapes(), strict=True)
            for shape in shapes
        ]
        shapes = np.array([shape for _, shape in placed])
        axes.scatter(
            shapes[:, 0],
            shapes[:, 1],
            s=55,
            marker=marker,
            color=COLORS[name],
            edgecolors="black",
            label=f"{name} anchors",
        )
        for stride, shape in placed:
            axes.annotate(str(stride), shape, (5, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="width at the input size, px", ylabel="height, px")
    _octaves(axes, "xy")
    axes.legend(loc="upper left")
    return figure


def plot_histograms(objects: BoxSet) -> Figure:
    """Plot histograms of the boxes' sizes and aspect ratios."""
    figure = Figure((11, 4), layout="constrained")
    sizes, ratios = figure.subplots(1, 2)
    widths, heights = objects.shapes.T
    normalised = objects.shapes / objects.image_sizes
    _histogram(sizes, np.sqrt(widths * heights), COLORS["boxes"], "boxes")
    _histogram(ratios, heights / widths, COLORS["boxes"], "in pixels")
    _histogram(
        ratios, normalised[:, 1] / normalised[:, 0], COLORS["current"], "if images are resized to a square"
    )
    sizes.set(title="Size", xlabel="square root of the area at the input size, px", ylabel="boxes")
    ratios.set(title="Aspect ratio", xlabel="height / width")
    ratios.margins(y=0.25)
    ratios.legend(loc="upper right")
    return figure


def plot_cluster_curve(mean_ious: Mapping[int, float]) -> Figure:
    """Plot how well k clusters fit the boxes' shapes, for each k."""
    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot(
        title="k-means on box shapes",
        xlabel="clusters, k",
        ylabel="mean IoU of a box with its nearest cluster",
    )
    axes.plot(list(mean_ious), list(mean_ious.values()), marker="o", color=COLORS["boxes"])
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    return figure


def plot_on_image(pixels: np.ndarray, boxes: np.ndarray, layouts: Mapping[str, Anchors]) -> Figure:
    """Draw some of an image's objects, each with the anchor that overlaps it most."""
    height, width = pixels.shape[:2]
    boxes = boxes[spread(len(boxes), MAX_DRAWN)]
    figure = Figure((7 * len(layouts), min(max(7 * height / width, 2), 12) + 0.5), layout="constrained")
    for position, (name, anchors) in enumerate(layouts.items(), start=1):
        grid = grid_for_image(anchors, height, width).boxes.double().numpy()
        ious = overlaps(boxes, grid)
        title = f"Objects (blue) and their best {name} anchors: mean IoU {ious.max(axis=1).mean():.2f}"
        axes = figure.add_subplot(1, len(layouts), position, title=title, xticks=[], yticks=[])
        axes.imshow(pixels, extent=(0, width, height, 0))
        for drawn, color in ((boxes, "#2b7bff"), (grid[ious.argmax(axis=1)], COLORS[name])):
            for x1, y1, x2, y2 in drawn:
                axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color, linewidth=1.4))
    return figure


def _histogram(axes: Axes, values: np.ndarray, color: str, label: str) -> None:
    edges = np.geomspace(values.min() / 1.2, values.max() * 1.2, 50).tolist()
    axes.hist(values, edges, color=color, alpha=0.6, label=f"{label}: median {np.median(values):.2f}")
    _octaves(axes, "x")


def _octaves(axes: Axes, which: str) -> None:
    """Give the axes `which` ("x", "y" or "xy") a base-2 logarithmic scale."""
    for name in which:
        getattr(axes, f"set_{name}scale")("log", base=2)
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:g}" if value >= 1 else f"1/{1 / value:g}")
        )
        axis.set_minor_formatter(NullFormatter())
