"""Formatting the anchor audit and the clusters as text."""

from collections.abc import Mapping
from typing import Any

import yaml

from frcnn.anchors.clustering import Clusters
from frcnn.config.anchors import Anchors
from frcnn.utils.tables import table

COLUMNS = {
    "reach50": "recall 0.5",
    "reach70": "recall 0.7",
    "mean_iou": "mean IoU",
    "positives": "positives",
    "fallback_only": "fallback only",
    "unmatched": "unmatched",
}


def summary_table(audits: Mapping[str, dict[str, Any]]) -> str:
    """Return a table with one row for each audited set of anchors."""
    keys = ("reach50", "reach70", "mean_iou")
    rows = [[name, *(audit[key] for key in keys)] for name, audit in audits.items()]
    return table(["anchors", *(COLUMNS[key] for key in keys)], rows)


def audit_table(title: str, audit: dict[str, Any]) -> str:
    """Return one audit as a table, with a row for each class, size, aspect ratio and pyramid level."""
    rows = [["all", *(audit[key] for key in ("boxes", *COLUMNS))]]
    for group, prefix in (("class", ""), ("size", "size "), ("ratio", "h/w "), ("level", "best at ")):
        rows += [
            [prefix + name, *(figures[key] for key in ("boxes", *COLUMNS))]
            for name, figures in audit[f"by_{group}"].items()
        ]
    width, height = audit["count_at"]
    return (
        f"{title}: {audit['count']:,} on a {width}×{height} input, at strides {list(audit['strides'])}\n"
        f"{table(['', 'boxes', *COLUMNS.values()], rows)}\n"
        f"The last three columns come from the anchor target layer, on {audit['matched_boxes']:,} boxes."
    )


def cluster_table(clusters: Clusters, k: int, unit: str) -> str:
    """Return a table of the clusters' shapes, and of the share of the boxes in each cluster."""
    rows = [
        [number, width, height, height / width, share]
        for number, ((width, height), share) in enumerate(
            zip(clusters.shapes.tolist(), clusters.shares.tolist(), strict=True), start=1
        )
    ]
    fewer = f" (the boxes have only {len(rows)} distinct shapes)" if len(rows) < k else ""
    return (
        f"k-means with k = {k}{fewer}, in {unit}: mean IoU {clusters.mean_iou:.3f} between centred shapes\n"
        f"{table(['cluster', 'width', 'height', 'h/w', 'share'], rows)}"
    )


def anchors_yaml(anchors: Anchors) -> str:
    """Return a YAML section that produces exactly these anchors in any config."""
    lines = [
        "anchors:",
        f"  strides: {list(anchors.strides)}",
        "  shapes:  # [width, height], for each stride",
    ]
    for shapes in anchors.level_shapes():
        rounded = [[round(side, 2) for side in shape] for shape in shapes]
        lines.append(f"    - {yaml.safe_dump(rounded, default_flow_style=True, width=1000).strip()}")
    bases = list(anchors.base_sizes) if anchors.base_sizes else "null"
    return "\n".join([*lines, f"  base_sizes: {bases}", f"  center_offset: {anchors.center_offset}"])
