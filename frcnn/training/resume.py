"""An earlier run, and what differs between it and the command that would resume it."""

import json
from typing import Any, NamedTuple

from frcnn.autoconfig.choices import is_stated, length_is_stated
from frcnn.config import Config, load_config, override_config
from frcnn.config.loading import Layer, flatten, from_layers
from frcnn.data.records import Dataset
from frcnn.data.splits.history import History
from frcnn.data.splits.holdout import record_checksum
from frcnn.data.splits.leaks import Division
from frcnn.utils.errors import UserError
from frcnn.weights.fine_tune import inherit
from frcnn.weights.history import starts_from_run
from frcnn.weights.migrations import read_record, with_frozen_stages
from frcnn.weights.run_folder import RunFolder

# Keys, and sections ending in a dot, that cannot change what is learnt. The fingerprint covers the data's.
HARMLESS = (
    *(
        "device",
        "runtime",
        "auto_limits",
        "machine.device",
        "machine.precision",
        "rpn.sampled_backward",
        "model.pretrained_file",
    ),
    *("eval.", "detection.", "proposal.pre_nms_test", "proposal.post_nms_test"),
    *("data.root", "data.format", "data.train", "data.val", "data.workers", "data.on_"),
    *("train.compile", "train.cuda_graphs", "train.log_every", "train.checkpoint_", "train.patience"),
)
SCORING = ("detection.", "proposal.pre_nms_test", "proposal.post_nms_test")
LENGTH = ("train.minutes", "train.steps", "train.epochs", "train.replans")
BATCHING = ("train.accumulate", "machine.processes")
NAMED = 5  # images named in a message


class Earlier(NamedTuple):
    run: RunFolder
    config: Config
    record: dict[str, Any]  # run.json
    finished: bool

    @classmethod
    def read(cls, run: RunFolder) -> "Earlier":
        config = load_config(run.config)
        record = read_record(run, starts_from_run(config))
        return cls(run, with_frozen_stages(config, record), record, run.metrics.exists())

    @property
    def inherited(self) -> History:
        return History.from_json(self.record["inherited"])

    def division(self, config: Config) -> Division:
        division = Division(**self.record["division"])
        return division if config.data.val == self.config.data.val else division._replace(held_out=None)

    def completed(self, config: Config) -> Config:
        """`config`, with what the run took from sources that may since have changed."""
        if self.record["first_version"] == 1:  # whose shipped configs, and rules for limits, were others
            layers = [Layer(self.config.model_dump(mode="json"), False), Layer(config.stated(), True)]
            config = with_frozen_stages(from_layers(layers, str(self.run.config)), self.record)
        elif "init_from" in config.stated().get("train", {}) and config.train.init_from:
            config = inherit(config, self.config)
        if config.auto or config.train.minutes:
            config = override_config(config, self._still_chosen(config), stated=False)
        if config.anchors.auto and self.record["auto_anchors"]:
            config = config.model_copy(update={"anchors": self.config.anchors})
        return config.model_copy(update={"auto": False})

    def _still_chosen(self, config: Config) -> list[str]:
        """The run's automatic choices, but for those that the user now sets."""
        keys = [each.partition("=")[0] for each in self.record["chosen"]]
        stated = [length_is_stated(config) if key in LENGTH else is_stated(config, key) for key in keys]
        return [each for each, own in zip(self.record["chosen"], stated, strict=True) if not own]


def fingerprint(dataset: Dataset) -> dict[str, Any]:
    """The classes, and a checksum for each image in order."""
    images = {
        use: {str(r.id): record_checksum(r) for r in split.records} for use, split in dataset.splits.items()
    }
    return {"classes": dataset.classes, **images}


def check_changes(earlier: Earlier, now: Config, new_record: dict[str, Any]) -> list[str]:
    """Returns the changes that are accepted, and raises if there are others."""
    folder, record = earlier.run.path, earlier.record
    old, new = _settings(earlier.config, record), _settings(now, new_record)
    changed = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in new | old if old.get(key) != new.get(key)
    }
    if record["budget"] and earlier.finished:  # whose config.yaml now holds the steps as they were taken
        changed = {key: text for key, text in changed.items() if key not in LENGTH}
    accepted = HARMLESS + ("train.minutes",) * bool(record["budget"] and now.train.minutes)
    # How a batch is divided changes only rounding, unless BatchNorm learns or there is dropout.
    divisible = now.model.norm_is_frozen and now.roi_head.kind != "vgg"
    harmless = [
        text for key, text in changed.items() if key.startswith(accepted) or (divisible and key in BATCHING)
    ]
    data_before, data_now = record["data"], new_record["data"]
    refused = [text for text in changed.values() if text not in harmless]
    if record["own"].keys() != new_record["own"].keys():
        passed = (", ".join(each["own"]) or "nothing" for each in (record, new_record))
        refused.append(f"what was passed from Python: {' -> '.join(passed)}")
    if data_before["classes"] != data_now["classes"]:
        refused.append(f"the classes: {data_before['classes']} -> {data_now['classes']}")
    refused += _image_changes("training", data_before["train"], data_now["train"])
    val_changes = _image_changes("validation", data_before["val"], data_now["val"])
    rescored = [text for key, text in changed.items() if key.startswith(SCORING)] + val_changes
    if earlier.finished and rescored:
        lines = "".join(f"\n  {text}" for text in rescored)
        raise UserError(
            f"{folder} has finished, and its metrics.json would not hold for these changes:{lines}\n"
            f"Nothing was changed. To score it in another way, give those settings to: frcnn eval {folder}"
        )
    if earlier.finished and changed.keys() & set(LENGTH):
        raise UserError(
            f"{folder} has finished, and its schedule cannot be stretched. Nothing was changed. To train its "
            "weights on in a new run, give the added minutes, epochs or steps, as in:\n"
            f"  frcnn train {folder} train.minutes=60"
        )
    if refused:
        lines = "".join(f"\n  {text}" for text in refused)
        raise UserError(
            f"{folder} cannot be resumed, because these changes would change its result:{lines}\n"
            f"Undo them, or start a new run from its weights: another --out, and train.init_from={folder}"
        )
    return harmless + val_changes


def _settings(config: Config, record: dict[str, Any]) -> dict[str, str]:
    tree = config.model_dump(mode="json") | {"machine": record["machine"]}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in flatten(tree).items()}


def _image_changes(use: str, before: dict[str, int], now: dict[str, int]) -> list[str]:
    kinds = {
        "added": [image for image in now if image not in before],
        "removed": [image for image in before if image not in now],
        "with other labels or pixels": [
            image for image in now if before.get(image, now[image]) != now[image]
        ],
    }
    changes = [
        f"{len(images)} {use} images {kind}: {', '.join(images[:NAMED])}{', ...' * (len(images) > NAMED)}"
        for kind, images in kinds.items()
        if images
    ]
    if not changes and list(before) != list(now):
        return [f"the order of the {use} images"]
    return changes
