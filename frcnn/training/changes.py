"""Compares a run with the command that would resume it, and decides which differences are acceptable."""

import json
from typing import Any

from frcnn.config import Config, flatten
from frcnn.config.layers import Layer, from_layers
from frcnn.data.problems import counted
from frcnn.training.setup import RunRecord
from frcnn.utils.errors import UserError
from frcnn.utils.shell import command_line
from frcnn.utils.version import __version__
from frcnn.weights.run_folder import RunFolder

# A key that starts with one of these changes only inference.
SCORING = (
    *("detection.", "proposal.pre_nms_test", "proposal.post_nms_test"),
    *("proposal.min_objectness", "roi_head.cascade_min_score"),
)
# A key that starts with one of these cannot change what is learnt. The data itself is compared by checksums.
HARMLESS = (
    *("device", "runtime", "machine.device", "machine.precision", "auto_limits"),
    *("rpn.sampled_backward", "model.pretrained_file"),
    *("eval.", *SCORING),
    *("data.root", "data.format", "data.train", "data.val", "data.workers", "data.on_"),
    *("train.compile", "train.cuda_graphs", "train.log_every", "train.checkpoint_", "train.patience"),
)
LENGTH = ("train.minutes", "train.steps", "train.epochs", "train.replans")
BATCHING = ("train.accumulate", "machine.processes")
LISTED_IMAGES = 5


def describe_request(config: Config) -> dict[str, Any]:
    """Return the entry `requested` of run.json: every setting of a command, and the keys the user set."""
    return {
        "release": __version__,
        "settings": _by_key(config.model_dump(mode="json")),
        "stated": list(_by_key(config.stated())),
    }


def _by_key(tree: dict[str, Any]) -> dict[str, Any]:
    """Return the settings by dotted key. `anchors` is one setting, because its keys depend on each other."""
    settings: dict[str, Any] = {}
    for name, value in tree.items():
        is_section = isinstance(value, dict) and name != "anchors"
        settings |= {f"{name}.{key}": each for key, each in value.items()} if is_section else {name: value}
    return settings


def resumed_config(saved: Config, record: RunRecord, requested: Config) -> Config:
    """Return a run's saved settings, with the changes that the resuming command asks for.

    A key changes if the user sets it for the first time, or if its value differs from that in the run's first
    command. A value that frcnn chose stays the same unless the user now sets it. Another release may ship
    other defaults, so in a run from another release, a key changes only if the user set it in either command.
    """
    tree, first, now = saved.model_dump(mode="json"), record["requested"], describe_request(requested)
    for key, value in now["settings"].items():
        is_set = key in now["stated"] and (
            key not in first["stated"] or key.startswith((*HARMLESS, "train.minutes"))
        )
        is_compared = first.get("release") == __version__ or key in first["stated"]
        differs = is_compared and value != first["settings"].get(key, value)
        is_settled = key == "auto" or (key == "anchors" and requested.anchors.auto and record["auto_anchors"])
        if not is_settled and (is_set or differs or key == "device"):
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = value
    return from_layers([Layer(tree, True)], "the resumed run").with_absolute_paths()


def check_changes(
    run: RunFolder, saved: Config, earlier: RunRecord, config: Config, record: RunRecord
) -> list[str]:
    """Return a description of each accepted change. Raise if a change would alter the run's result."""
    old, new, finished = _as_text(saved, earlier), _as_text(config, record), run.metrics.exists()
    changed = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in new | old if old.get(key) != new.get(key)
    }
    if earlier["budget"] and finished:  # Its config.yaml now holds the steps that were taken.
        changed = {key: text for key, text in changed.items() if key not in LENGTH}
    accepted = HARMLESS + ("train.minutes",) * bool(earlier["budget"] and config.train.minutes)
    # How a batch is divided changes only rounding, unless BatchNorm learns or the head has dropout.
    if config.model.norm_is_frozen and config.roi_head.kind != "vgg":
        accepted += BATCHING
    before, now = earlier["data"], record["data"]
    val_changes = _image_changes("validation", before["val"], now["val"])

    rescored = [text for key, text in changed.items() if key.startswith(SCORING)] + val_changes
    if finished and rescored:
        raise UserError(
            f"{run.path} has finished, and these changes would make its scores wrong:{_lines(rescored)}\n"
            f"To score it in another way, give the settings to: {command_line(['frcnn', 'eval', run.path])}"
        )
    if finished and changed.keys() & set(LENGTH):
        raise UserError(
            f"{run.path} has finished, and its schedule cannot be extended. To continue from its weights in "
            "a new run, give the additional minutes, epochs or steps, as in:\n"
            f"  {command_line(['frcnn', 'train', run.path, 'train.minutes=60'])}"
        )

    refused = [text for key, text in changed.items() if not key.startswith(accepted)]
    if earlier["own"].keys() != record["own"].keys():
        passed = (", ".join(each["own"]) or "nothing" for each in (earlier, record))
        refused.append(f"what was passed from Python: {' -> '.join(passed)}")
    if before["classes"] != now["classes"]:
        refused.append(f"the classes: {before['classes']} -> {now['classes']}")
    refused += _image_changes("training", before["train"], now["train"])
    if refused:
        raise UserError(
            f"{run.path} cannot be resumed, because these changes would alter its result:{_lines(refused)}\n"
            f"Undo them, or start from its weights with another --out and train.init_from={run.path}"
        )
    return [*changed.values(), *val_changes]


def _as_text(config: Config, record: RunRecord) -> dict[str, str]:
    tree = config.model_dump(mode="json") | {"machine": record["machine"]}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in flatten(tree).items()}


def _lines(texts: list[str]) -> str:
    return "".join(f"\n  {text}" for text in texts)


def _image_changes(use: str, before: dict[str, int], now: dict[str, int]) -> list[str]:
    """Describe the differences between two splits, each given as checksums by image id."""
    kinds = {
        "added": [image for image in now if image not in before],
        "removed": [image for image in before if image not in now],
        "with other labels or pixels": [
            image for image in now if before.get(image, now[image]) != now[image]
        ],
    }
    changes = [
        f"{counted(len(images), f'{use} image')} {kind}: {', '.join(images[:LISTED_IMAGES])}"
        + ", ..." * (len(images) > LISTED_IMAGES)
        for kind, images in kinds.items()
        if images
    ]
    if not changes and list(before) != list(now):
        return [f"the order of the {use} images"]
    return changes
