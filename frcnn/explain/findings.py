"""Running all analyses of `frcnn explain`, in the order that needs the fewest passes of the network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from frcnn.config import as_overrides
from frcnn.data.dataset import read_training_split
from frcnn.data.own_data import for_scoring
from frcnn.data.records import Dataset, Record
from frcnn.data.samples import Data
from frcnn.evaluation.coco import coco_scores
from frcnn.explain.advice import (
    TRIAL_IMAGES,
    AdviceSearch,
    ExplainedModel,
    advise,
    renamed_task,
    sample_indices,
)
from frcnn.explain.comparison import OtherRun, compare
from frcnn.explain.errors import Judged, judge_split
from frcnn.explain.explanation import explain
from frcnn.explain.funnel import Funnel, collect_funnel, follow_objects, follow_training
from frcnn.explain.preferences import Preference, anchor_preferences
from frcnn.explain.replay import Recording
from frcnn.explain.retraining import retraining_advice
from frcnn.explain.suspects import Suspect, find_suspects, suspect_row
from frcnn.inference.engine import detect_records, detection_limit
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

TRAINING_IMAGES = 1000  # the most training images that are searched for wrong labels


class Findings(NamedTuple):
    """The results of all analyses, from which the report is made."""

    report: dict[str, Any]  # in the form of `explain --json`
    records: Sequence[Record]
    results: Sequence[Instances]
    judged: Judged
    funnel: Funnel
    suspects: list[Suspect]  # in the same order as `report["suspect_labels"]`
    changed: dict[str, list[tuple[Record, int]]]  # as in `Comparison`
    preferences: list[Preference]


def examine(
    subject: ExplainedModel,
    dataset: Dataset,
    data: Data | None,
    other: OtherRun | None,
    quick: bool,
    progress: Progress,
) -> Findings:
    """Analyse the model on the dataset's validation split.

    Args:
        subject: The model to explain.
        dataset: The dataset that it is scored on.
        data: The caller's own samples, if the dataset was made from them.
        other: A run to compare with.
        quick: Whether to skip trying other settings and searching the training split.
        progress: A function that is called as the work advances.
    """
    engine, split, classes = subject.engine, dataset.splits["val"], dataset.classes
    config, records, notes = engine.config, split.records, []

    sample = [records[i] for i in sample_indices(records, config, TRIAL_IMAGES)]
    recording = Recording(engine, sample)
    by_id = dict(zip(_ids(sample), follow_objects(recording.engine, sample, progress), strict=True))
    if rest := [record for record in records if record.id not in by_id]:
        by_id |= zip(_ids(rest), follow_objects(engine, rest, progress), strict=True)
        notes.append(f"The counts for the training stages cover {len(sample)} of the {len(records)} images.")
    followed = [by_id[record.id] for record in records]
    results, funnel = [image.result for image in followed], collect_funnel(records, followed)
    judged, scored = judge_split(records, results), subject.scored(records, results, config)
    report = explain(split, results, judged, funnel, classes, config)
    report["training"] = follow_training(
        engine, sample, renamed_task(progress, "Running the training stages")
    )
    report["model_classes"] = classes[: engine.model.num_classes]
    report |= {"ap_interval": scored.interval(), "advice": [], "trials": [], "training_split": None}

    suspects = [(each, split.name) for each in find_suspects(records, results, engine.model.num_classes)]
    if quick:
        notes.append(
            "Because of --quick, no other settings were tried and the training labels were not checked."
        )
    else:
        search = AdviceSearch(subject, recording, [by_id[record.id].result for record in sample], progress)
        lost = {step: count / max(1, report["objects"]) for step, count in report["lost"].items()}
        report["advice"], skipped = advise(search, records, scored, lost)
        report["trials"] = [
            {"overrides": as_overrides(each.changes), "gain": each.scored.ap - search.base.scored.ap}
            for each in search.trials
        ]
        notes += skipped
        try:
            report["training_split"], more = _in_training_split(subject, dataset, data, notes, progress)
            suspects += [(each, report["training_split"]["split"]) for each in more]
        except UserError as error:
            notes.append(f"The training labels were not checked. {error}")
    suspects.sort(key=lambda pair: -pair[0].suspicion)
    report["suspect_labels"] = [suspect_row(each, name, classes) for each, name in suspects]
    report["untested_advice"] = retraining_advice(report, funnel, config)

    report["against"] = None
    changed: dict[str, list[tuple[Record, int]]] = {}
    if other:
        shared = [record for record in records if record.id in other.unseen]
        own = [by_id[record.id].result for record in shared]
        report["against"], changed = compare(other.opened, shared, own, classes, config, progress)
        if seen := len(records) - len(shared):
            notes.append(f"The comparison leaves out {seen} images that the other run trained on.")
    report["notes"] = notes
    preferences = anchor_preferences(engine, records)
    return Findings(report, records, results, judged, funnel, [s for s, _ in suspects], changed, preferences)


def _in_training_split(
    subject: ExplainedModel, dataset: Dataset, data: Data | None, notes: list[str], progress: Progress
) -> tuple[dict[str, Any] | None, list[Suspect]]:
    """Return the scores and the suspect labels of the training images that are not in the scored split."""
    model, config, val = subject.engine.model, subject.engine.config, dataset.splits["val"]
    if data is None:
        split = read_training_split(config, dataset.classes, progress)
    else:
        known = dict(zip(dataset.classes, val.category_ids, strict=True))
        split = for_scoring(data._replace(val=None), known, config, progress).splits["val"]
    scored = {
        record.path or record.id for record in val.records if record.path or (data and data.val is None)
    }
    others = [record for record in split.records if (record.path or record.id) not in scored]
    if not others:
        return None, []
    records = [others[i] for i in sample_indices(others, config, TRAINING_IMAGES)]
    if len(records) < len(others):
        notes.append(
            f"The labels were checked in {len(records)} of the {len(others)} training images. "
            f"To check all of them, add data.val={split.name}."
        )
    results = detect_records(subject.engine, records, renamed_task(progress, "Checking the training labels"))
    num_classes = max(subject.num_classes, *(each.objects.labels.max(initial=0) + 1 for each in records))
    scores = coco_scores(records, results, num_classes, detection_limit(records, config)).overall
    figures = {"split": split.name, "images": len(records), "ap": scores["ap"], "ap50": scores["ap50"]}
    return figures, find_suspects(records, results, model.num_classes)


def _ids(records: Sequence[Record]) -> list[int | str]:
    return [record.id for record in records]
