"""Keeping a run's scoring within its share of a time budget, by scoring only as many images as fit.

The images are taken in one fixed random order, so any two subsets of a split share their first images.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from frcnn.autoconfig.scoring_time import MIN_SCORED, scoring_limit
from frcnn.config import Config
from frcnn.data.loader.tiles import tiles
from frcnn.data.records import Record
from frcnn.training import budget
from frcnn.training.distributed import ProcessGroup
from frcnn.utils.progress import Progress

T = TypeVar("T")
DETECTING_SHARE = 0.85  # of the time limit; the rest is left for the metrics, the pictures and the files
ONE_PROCESS = ProcessGroup()


def detect_in_time(
    detect: Callable[[Sequence[Record], Progress], list[T]],
    records: Sequence[Record],
    config: Config,
    progress: Progress,
    count: int | None = None,
    group: ProcessGroup = ONE_PROCESS,
) -> tuple[list[Record], list[T]]:
    """Run `detect` on as many records as the time allows. Return those records, in order, and their results.

    Args:
        detect: A function that returns one result for each record that it is given.
        records: The whole validation split.
        config: The run's settings. Without `train.minutes` and `eval.time_share`, all records are used.
        progress: A function that is told how far the work has come.
        count: How many records an earlier scoring of this run used. The same records are then used again.
        group: The processes that call this function together. The first one decides for all.
    """
    limit = scoring_limit(config)
    if limit == np.inf:
        return list(records), detect(records, progress)
    order = np.random.default_rng(0).permutation(len(records))
    work = np.cumsum([0, *(len(tiles(records[i].height, records[i].width, config.input)) for i in order)])
    results: list[T] = []
    since, goal = budget.now(), min(count or len(records), len(records))

    def affordable() -> int:
        """Return how many records fit into the time, at the speed so far."""
        allowed = work[len(results)] * DETECTING_SHARE * limit / max(budget.now() - since, 1e-9)
        return int(work.searchsorted(allowed, side="right")) - 1

    def overall(start: int, end: int, task: str, done: int, total: int, detail: str = "") -> None:
        progress(task, start + (end - start) * done // total, int(work[goal]), detail)

    # Each round at most doubles the number of records that are done, so that the speed is checked in time.
    while (start := len(results)) < goal:
        end = min(goal, count or 2 * start or int(work.searchsorted(MIN_SCORED)))
        in_round = partial(overall, int(work[start]), int(work[end]))
        results += detect([records[index] for index in order[start:end]], in_round)
        if end < goal:
            goal = group.on_rank_zero(affordable)
            if goal <= end:
                progress("Detecting", int(work[end]), int(work[end]))
    by_position = order[: len(results)].argsort()
    return [records[order[index]] for index in by_position], [results[index] for index in by_position]
