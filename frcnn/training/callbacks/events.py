"""What a callback is handed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image


class LazyMetrics(Mapping[str, float]):
    """Floats that are fetched when they are first read, since that makes the host wait for the GPU."""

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
    step: int  # optimiser steps taken, so 1 after the first
    total_steps: int
    run: Path
    metrics: Mapping[str, Any]  # of a step, floats by TensorBoard tag; otherwise what metrics.json holds
    # Of a step:
    means: Mapping[str, float] = field(default_factory=dict)  # the metrics, since the last logged step
    should_log: bool = False  # frcnn reads the metrics at this step, so reading them adds no wait
    should_save: bool = False
    # Of a validation:
    funnel: Mapping[str, int] = field(default_factory=dict)  # objects left after each step of the funnel
    threshold: Mapping[str, float] = field(default_factory=dict)  # the best by F1, and its figures
    pictures: Sequence[Image.Image] = ()

    should_stop: bool = False

    def stop(self) -> None:
        """End the run at this step. Its weights are saved and scored, and `on_end` is called."""
        self.should_stop = self.should_log = self.should_save = True
