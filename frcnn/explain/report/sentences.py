"""The sentences that the page and the terminal share. Every `report` is in the form of `explain --json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from frcnn.data.problems import counted
from frcnn.evaluation.metrics import ap_name
from frcnn.explain.advice import MIN_GAIN


def signed_points(change: float | None) -> str:
    """Return a change in AP as points with a sign, such as "+2.3"."""
    return "-" if change is None else f"{100 * change:+z.1f}"


def interval_points(interval: Sequence[float] | None) -> str:
    """Return the interval of a change in AP, such as "-0.4 to +2.3"."""
    return " to ".join(map(signed_points, interval)) if interval else "too few images"


def gain(advice: Mapping[str, Any], report: Mapping[str, Any]) -> str:
    """Return what one piece of tested advice gains and costs."""
    return (
        f"The {ap_name(report['metrics'])} rises by {100 * advice['gain']:.1f} points to {advice['ap']:.1%} "
        f"(95% interval of the gain: {interval_points(advice['interval'])}). "
        f"Inference takes {advice['time']:.1f} times as long."
    )


def no_advice(report: Mapping[str, Any]) -> str:
    """Return why the report recommends no other settings."""
    if not report["trials"]:
        return "No other settings were tried."
    text = f"No other settings clearly raised AP, in {counted(len(report['trials']), 'trial')}."
    if (best := report["trials"][0])["gain"] >= MIN_GAIN:
        text += (
            f" The best trial, {' '.join(best['overrides'])}, gained {100 * best['gain']:.1f} points. "
            f"That may be chance, because its 95% interval is {interval_points(best['interval'])}."
        )
    return text


def lower_threshold(report: Mapping[str, Any]) -> str:
    """Return what `report["lower_threshold"]` gains and costs."""
    best, lower = report["best_threshold"], report["lower_threshold"]
    return (
        f"If a missed object is worse for you than a false positive, "
        f"lower the score threshold to {lower['score']:.3f}. "
        f"Recall rises from {best['recall']:.1%} to {lower['recall']:.1%}, "
        f"and precision goes from {best['precision']:.1%} to {lower['precision']:.1%}."
    )


def difference(report: Mapping[str, Any]) -> str:
    """Return the overall difference between this run and the run that it is compared with."""
    against = report["against"]
    if against["ap"] is None:
        return "The two runs cannot be compared, because the images have no labelled objects."
    points = round(100 * against["difference"], 1)
    amount = f"{abs(points)} points {'higher' if points > 0 else 'lower'} than" if points else "the same as"
    verdict = "There are too few images to tell whether the difference is chance."
    if against["interval"]:
        verdict = f"The 95% interval of the difference is {interval_points(against['interval'])}, so " + (
            "chance does not explain it." if against["exceeds_noise"] else "it may be chance."
        )
    return (
        f"This run's {against['metric']} is {amount} that of {against['name']}: "
        f"{against['ap']:.1%} against {against['other_ap']:.1%}. {verdict}"
    )


def changed_objects(report: Mapping[str, Any]) -> str:
    """Return how many objects only one of the two compared runs finds."""
    against = report["against"]
    return (
        f"This run finds {counted(len(against['gained']), 'object')} that {against['name']} misses, "
        f"and misses {counted(len(against['lost']), 'object')} that {against['name']} finds. "
        f"Each run uses its own best score threshold: {against['threshold']:.3f} for this run, "
        f"and {against['other_threshold']:.3f} for the other."
    )
