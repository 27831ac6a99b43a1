"""Running all analyses of `frcnn explain`, in the order that needs the fewest passes of the network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from frcnn.config import Config
from frcnn.data.dataset import read_training_split
from frcnn.data.own_data import for_scoring
from frcnn.data.problems import counted
from frcnn.data.records import Dataset, Record
from frcnn.data.samples import Data
from frcnn.evaluation.coco import task_scores
from frcnn.evaluation.thresholds import best_threshold
from frcnn.explain.advice import advise
from frcnn.explain.commands import Commands
from frcnn.explain.comparison import Comparison, OtherRun, compare
from frcnn.explain.errors import Judged, judge_split
from frcnn.explain.explanation import explain
from frcnn.explain.funnel import Funnel, at_threshold, collect_funnel, follow_objects, follow_training
from frcnn.explain.preferences import Preference, anchor_preferences
from frcnn.explain.replay import Recording
from frcnn.explain.retraining import retraining_advice
from frcnn.explain.subject import ExplainedModel
from frcnn.explain.suspects import Suspect, find_suspects, suspect_row
from frcnn.explain.threshold_advice import class_thresholds_command, lower_threshold
from frcnn.explain.trials import TRIAL_IMAGES, Trials, renamed_task, sample_indices
from frcnn.inference.engine import detect_records, detection_limit
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

TRAINING_IMAGES = 1000  # the most training images that are searched for wrong labels


class Findings(NamedTuple):
    """The results of all analyses, from which the report is made."""

    report: dict[str, Any]  # in the form of `explain --json`
    config: Config
    records: Sequence[Record]
    results: Sequence[Instances]
    judged: Judged
    funnel: Funnel  # at the best threshold
    suspects: list[Suspect]  # in the same order as `report["suspect_labels"]`
    comparison: Comparison | None
    preferences: list[Preference]  # only for FreeAnchor


def examine(
    subject: ExplainedModel,
    dataset: Dataset,
    data: Data | None,
    other: OtherRun | None,
    quick: bool,
    commands: Commands,
    progress: Progress,
) -> Findings:
    """Analyse the model on the dataset's validation split.

    Args:
        subject: The model to explain.
        dataset: The dataset that it is scored on.
        data: The caller's own samples, if the dataset was made from them.
        other: A run to compare with.
        quick: Whether to skip trying other settings and searching the training split.
        commands: Writes the commands that apply the advice.
        progress: A function that is called as the work advances.
    """
    engine, split, classes = subject.engine, dataset.splits["val"], dataset.classes
    config, records, notes = engine.config, split.records, []

    sample = [records[i] for i in sample_indices(records, config, TRIAL_IMAGES)]
    has_branch = config.task == "masks" or subject.parts.roi_branch is not None
    recording = None if quick or has_branch else Recording(engine, sample)
    on_sample = follow_objects(recording.engine if recording else engine, sample, progress)
    by_id = dict(zip(_ids(sample), on_sample, strict=True))
    if rest := [record for record in records if record.id not in by_id]:
        by_id |= zip(_ids(rest), follow_objects(engine, rest, progress), strict=True)
        notes.append(f"The counts for the training stages cover {len(sample)} of the {len(records)} images.")
    followed = [by_id[record.id] for record in records]
    results = [image.result for image in followed]

    judged, scored = judge_split(records, results), subject.scored(records, results, config)
    outcomes = judged.outcomes(len(classes))
    threshold = best_threshold(outcomes)
    funnel = at_threshold(collect_funnel(records, followed), judged, threshold.score if threshold else 0)
    report = explain(split, results, judged, threshold, funnel, classes, config)
    report["training"] = follow_training(
        engine, sample, renamed_task(progress, "Running the training stages")
    )
    report["model_classes"] = classes[: engine.model.num_classes]
    report["thresholds_command"] = class_thresholds_command(report, commands)
    report["lower_threshold"] = lower_threshold(report, outcomes, commands)
    report |= {"ap_interval": scored.interval(), "advice": [], "trials": [], "training_split": None}

    suspects = [(each, split.name) for each in find_suspects(records, results, engine.model.num_classes)]
    if quick:
        notes.append(
            "Because of --quick, no other settings were tried and the training labels were not checked."
        )
    else:
        base = subject.scored(sample, [each.result for each in on_sample], config) if rest else scored
        lost = {step: count / max(1, report["objects"]) for step, count in report["lost"].items()}
        trials = Trials(subject, sample, base, recording, progress)
        report["advice"], report["trials"], skipped = advise(trials, records, scored, lost, commands)
        notes += skipped
        try:
            report["training_split"], more = _in_training_split(subject, dataset, data, notes, progress)
            suspects += [(each, report["training_split"]["split"]) for each in more]
        except UserError as error:
            notes.append(f"The training labels were not checked. {error}")
    suspects.sort(key=lambda pair: -pair[0].suspicion)
    report["suspect_labels"] = [suspect_row(each, name, classes) for each, name in suspects]
    report["untested_advice"] = retraining_advice(report, funnel, config, commands)

    comparison = compare(other, records, results, report, config, progress) if other else None
    report["against"] = comparison and comparison.figures
    if comparison and (seen := len(records) - comparison.figures["images"]):
        notes.append(f"The comparison leaves out {counted(seen, 'image')} that the other run trained on.")
    report["notes"] = notes
    preferences = (
        anchor_preferences(engine, records) if config.anchor_target.matching == "free_anchor" else []
    )
    ranked = [suspect for suspect, _ in suspects]
    return Findings(report, config, records, results, judged, funnel, ranked, comparison, preferences)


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
    scores = task_scores(records, results, num_classes, detection_limit(records, config)).overall
    figures = {
        "split": split.name,
        "images": len(records),
        "all_images": len(others),
        "ap": scores["ap"],
        "ap50": scores["ap50"],
    }
    return figures, find_suspects(records, results, model.num_classes)


def _ids(records: Sequence[Record]) -> list[int | str]:
    return [record.id for record in records]
