"""Starts a model from an earlier model's settings and weights, even if the classes or anchors differ."""

from collections.abc import Sequence
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config, flatten
from frcnn.config.anchors import Anchors
from frcnn.config.layers import Layer, from_layers, layers_of
from frcnn.models.build import OutputRows, output_layers
from frcnn.models.detector import Detector
from frcnn.utils.errors import UserError
from frcnn.weights.file import read_weights

# With another value for one of these keys, the same weights compute something else.
SHIFTING = ("model.norm_eps", "model.normalise", "roi_head.aligned")
# The sections that shape the network. Anchors are measured in input pixels, so `input` is inherited too.
INHERITED = ("task", "model", "input", "anchors", "rpn", "roi_head", "retinanet")
MATCHING = ("anchor_target", "free_anchor")
MASK_BRANCH = "roi_head.mask_branch"
Rows = dict[int, int]  # maps a row of the new tensor to the row of the old tensor


class Axis(NamedTuple):
    """One axis of an output layer, which has a row for each combination of anchor shape, class and value."""

    kept: Rows
    before: int  # the length of the axis in the old layer
    now: int  # and in the new layer


def inherit(config: Config, source: Config) -> Config:
    """Return `config` with the task and architecture of `source`. The user's own keys keep their values."""
    everything, stated = layers_of(config)
    ours, theirs = flatten(everything.tree), source.model_dump(mode="json")
    # A shipped config keeps its detector, and any matching except the default recipe's: the user chose it.
    detector = ours.get("model.detector", source.model.detector)
    sections = [*INHERITED] if detector == source.model.detector else ["model"]
    if detector == source.model.detector and ours.get("anchor_target.matching", "nearest") == "nearest":
        same = (detector, source.anchor_target.matching) == (
            config.model.detector,
            config.anchor_target.matching,
        )
        sections += () if same else MATCHING
    if source.task == "masks" and "task" in sections:  # Other runs have no weights that need these settings.
        sections.append("mask_head")
    if stated.tree.get("anchors", {}).keys() - {"auto"}:
        sections = [name for name in sections if name != "anchors"]
    if ours.get("task", "boxes") != "boxes":  # The user chose a shipped config that has a task.
        theirs["task"] = ours["task"]
    theirs["model"]["detector"] = detector
    del theirs["input"]["pixel_range"]  # It is fitted to the new data.
    taken = Layer({name: theirs[name] for name in sections}, stated=False)
    return from_layers([everything, taken, stated], "the settings inherited through train.init_from")


def matching_classes(before: Sequence[str], now: Sequence[str]) -> Rows:
    """Map each new label to the old label with the same name, ignoring case. An exact match wins."""
    folded = {name.casefold(): old for old, name in enumerate(before)}
    return {
        new: before.index(name) if name in before else folded[name.casefold()]
        for new, name in enumerate(now)
        if name.casefold() in folded
    }


def start_from(weights: Path, model: Detector, config: Config, classes: Sequence[str]) -> str:
    """Load the earlier weights that fit into `model`, and return a message that lists what is untrained."""
    (info, saved), state = read_weights(weights), model.state_dict()
    was, now = (each.model.backbone for each in (info.config, config))
    if was.partition(".")[0] != now.partition(".")[0]:
        raise UserError(
            f"train.init_from: {weights} has the backbone {was}, not {now}. "
            f"Set model.backbone={was}, or do not set it."
        )

    labels = matching_classes(info.classes, classes)
    by_class = Axis(labels, len(info.classes), len(classes))
    by_shape = _matching_shapes(info.config.anchors, config.anchors)
    had = output_layers(info.config)
    outputs = {layer: rows for layer, rows in output_layers(config).items() if layer in had}
    kept_rows = {layer: _kept_rows(had[layer], rows, by_shape, by_class) for layer, rows in outputs.items()}

    layers = []
    for key, tensor in state.items():
        layer = key.rpartition(".")[0]
        skip = 1 if layer in outputs else 0  # these layers may have another number of rows
        if key not in saved or saved[key].shape[skip:] != tensor.shape[skip:]:
            layers.append(layer)
        elif layer in outputs:
            tensor[list(kept_rows[layer])] = saved[key][list(kept_rows[layer].values())]
        else:
            tensor.copy_(saved[key])
    model.load_state_dict(state)  # refreshes what is derived from the weights
    if config.model.pretrained and (lost := [layer for layer in layers if layer.startswith("backbone.body")]):
        raise UserError(
            f"train.init_from: {weights} has no weights for {lost[0]}. Use that run's model settings."
        )

    new_classes = [name for new, name in enumerate(classes) if new not in labels]
    new_shapes = by_shape.now - len(by_shape.kept)
    adds_masks = config.task == "masks" != info.config.task
    fresh = [
        *([f"the classes {', '.join(new_classes)}"] if new_classes else []),
        *([f"the outputs for {new_shapes} anchor shapes"] if new_shapes else []),
        *(f"the deltas of {layer}" for layer, rows in outputs.items() if rows.units != had[layer].units),
        *dict.fromkeys(
            "the mask branch" if adds_masks and each.startswith(MASK_BRANCH) else each for each in layers
        ),
    ]
    shifts = [key for key in SHIFTING if attrgetter(key)(info.config) != attrgetter(key)(config)]
    caution = f", which was trained with another value of {' and '.join(shifts)}" if shifts else ""
    outcome = f"These parts start untrained: {'; '.join(fresh)}." if fresh else "All weights were kept."
    return f"Starting from {weights}{caution}. {outcome}"


def _kept_rows(before: OutputRows, now: OutputRows, shapes: Axis, classes: Axis) -> Rows:
    """Map each row of a new output layer to the row of the old layer that it can be copied from."""
    if len(before.units) != len(now.units):  # one layer predicts upright boxes, and the other rotated boxes
        return {}
    single = Axis({0: 0}, 1, 1)
    if now.background:
        kept = {0: 0} | {new + 1: old + 1 for new, old in classes.kept.items()}
        classes = Axis(kept, classes.before + 1, classes.now + 1)
    elif not before.by_class:
        classes = Axis(dict.fromkeys(range(classes.now), 0), 1, classes.now) if now.by_class else single
    elif not now.by_class:  # any class's box is a better start than none
        classes = Axis({0: next(iter(classes.kept.values()), 0)}, classes.before, 1)
    same_unit = {i: i for i, unit in enumerate(now.units) if unit == before.units[i]}
    axes = shapes if now.by_shape else single, classes, Axis(same_unit, len(now.units), len(now.units))

    rows = {0: 0}
    for axis in axes:
        pairs = product(rows.items(), axis.kept.items())
        rows = {new * axis.now + i: old * axis.before + j for (new, old), (i, j) in pairs}
    return rows


def _matching_shapes(before: Anchors, now: Anchors) -> Axis:
    """Match the anchor shapes of two heads. A shape matches if it is equal on every level that both use."""

    def slots(anchors: Anchors) -> list[dict[int, tuple[float, float]]]:
        levels = dict(zip(anchors.strides, anchors.level_shapes(), strict=True))
        return [
            {
                s: (round(shapes[i][0], 1), round(shapes[i][1], 1))
                for s, shapes in levels.items()
                if i < len(shapes)
            }
            for i in range(anchors.most_shapes())
        ]

    kept = {
        new: old
        for new, wanted in enumerate(slots(now))
        for old, had in enumerate(slots(before))
        if (shared := wanted.keys() & had.keys()) and all(wanted[stride] == had[stride] for stride in shared)
    }
    return Axis(kept, before.most_shapes(), now.most_shapes())
