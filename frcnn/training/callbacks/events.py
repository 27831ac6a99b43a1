"""The event that is passed to every callback."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image


class LazyMetrics(Mapping[str, float]):
    """Metrics that are copied from the GPU only when first read, because the copy makes the host wait."""

    def __init__(self, fetch: Callable[[], dict[str, float]]) -> None:
        self._fetch = fetch

    @cached_property
    def _values(self) -> dict[str, float]:
        return self._fetch()

    def __getitem__(self, tag: str) -> float:
        return self._values[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        return dict, (self._values,)


@dataclass
class Event:
    """The state of a run after a step, after a validation, or at its end.

    Example:
        class StopWhenGood:
            def on_validation(self, event):
                if event.metrics["ap50"] > 0.9:
                    event.stop()
    """

    step: int  # the number of optimiser steps taken, so 1 after the first step
    total_steps: int
    run: Path  # the run folder
    metrics: Mapping[str, Any]  # after a step, floats by TensorBoard tag; otherwise as in metrics.json
    # Set only in `on_step`:
    means: Mapping[str, float] = field(default_factory=dict)  # the metrics' means since the last logged step
    should_log: bool = False  # frcnn reads the metrics at this step, so reading them adds no wait
    should_save: bool = False
    # Set only in `on_validation`:
    funnel: Mapping[str, int] = field(default_factory=dict)  # how many objects survive each filter
    threshold: Mapping[str, float] = field(default_factory=dict)  # the best F1's score, precision, recall, f1
    pictures: Sequence[Image.Image] = ()

    should_stop: bool = False

    def stop(self) -> None:
        """End the run at this step. Its weights are saved and scored, and `on_end` is called."""
        self.should_stop = self.should_log = self.should_save = True
