"""Starting from an earlier run's weights, on other classes or anchors."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file

from frcnn.config import Config
from frcnn.config.anchors import Anchors
from frcnn.errors import UserError
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.models.weights import WeightsInfo, read_info

Rows = dict[int, int]  # for a row of the new tensor, the row of the old one


def start_from(weights: Path, model: FasterRCNN, classes: Sequence[str]) -> str:
    """Load every tensor and row that still applies, and return a sentence on what starts fresh."""
    info, saved, state = read_info(weights), load_file(weights), model.state_dict()
    was, now = (config.model.backbone for config in (info.config, model.config))
    if was.partition(".")[0] != now.partition(".")[0]:
        raise UserError(
            f"train.init_from: {weights} has the backbone {was}, not {now}. Set model.backbone={was}."
        )

    by_rows = _output_rows(info, model.config, classes)
    layers = []
    for key, tensor in state.items():
        layer = key.rpartition(".")[0]
        skip = 1 if layer in by_rows else 0  # these layers may have another number of rows
        if key not in saved or saved[key].shape[skip:] != tensor.shape[skip:]:
            layers.append(layer)
        elif layer in by_rows:
            tensor[list(by_rows[layer])] = saved[key][list(by_rows[layer].values())]
        else:
            tensor.copy_(saved[key])
    model.load_state_dict(state)  # refreshes what is derived from the weights
    if model.config.model.pretrained and (
        lost := [layer for layer in layers if layer.startswith("backbone.")]
    ):
        raise UserError(
            f"train.init_from: {weights} has no weights for {lost[0]}. Use that run's model settings."
        )

    new_classes = [name for name in classes if name not in info.classes]
    new_shapes = (len(state["rpn_head.predict.bias"]) - len(by_rows["rpn_head.predict"])) // 5
    fresh = [
        *([f"the classes {', '.join(new_classes)}"] if new_classes else []),
        *([f"the RPN's outputs for {new_shapes} anchor shapes"] if new_shapes else []),
        *(
            []
            if by_rows["roi_head.regress"] or len(new_classes) == len(classes)
            else ["the head's box outputs"]
        ),
        *dict.fromkeys(layers),
    ]
    return f"Starting from {weights}. What starts fresh: {'; '.join(fresh) or 'nothing'}."


def _output_rows(info: WeightsInfo, config: Config, classes: Sequence[str]) -> dict[str, Rows]:
    """Class rows are matched by name, and the RPN's rows by anchor shape."""
    labels = {new: info.classes.index(name) for new, name in enumerate(classes) if name in info.classes}
    same_units = info.config.roi_head.box_weights == config.roi_head.box_weights
    if info.config.roi_head.shared_box:
        boxes = dict.fromkeys(range(1 if config.roi_head.shared_box else len(classes)), 0)
    elif config.roi_head.shared_box:
        boxes = {0: next(iter(labels.values()), 0)}  # any class's box is a better start than none
    else:
        boxes = labels
    return {
        "roi_head.classify": {0: 0} | {new + 1: old + 1 for new, old in labels.items()},
        "roi_head.regress": _widened(boxes, 4) if same_units else {},
        "rpn_head.predict": _widened(_matching_slots(info.config.anchors, config.anchors), 5),
    }


def _matching_slots(before: Anchors, now: Anchors) -> Rows:
    """An output of the shared head applies if it stands for the same shape on every level that both use."""

    def slots(anchors: Anchors) -> list[dict[int, tuple[float, float]]]:
        levels = dict(zip(anchors.strides, anchors.level_shapes(), strict=True))
        return [
            {
                s: (round(shapes[i][0], 1), round(shapes[i][1], 1))
                for s, shapes in levels.items()
                if i < len(shapes)
            }
            for i in range(max(map(len, levels.values())))
        ]

    return {
        new: old
        for new, wanted in enumerate(slots(now))
        for old, had in enumerate(slots(before))
        if (shared := wanted.keys() & had.keys()) and all(wanted[stride] == had[stride] for stride in shared)
    }


def _widened(rows: Rows, width: int) -> Rows:
    return {new * width + i: old * width + i for new, old in rows.items() for i in range(width)}
