"""Helpers that several public functions share. Slow imports wait until they are needed."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from frcnn.data.samples import Data
from frcnn.models.parts import Parts
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress

if TYPE_CHECKING:
    from frcnn.data.records import Split
    from frcnn.inference.engine import AnyEngine
    from frcnn.inference.opening import Opened, SomeEngine
    from frcnn.inference.trained import Trained

AnyPath = str | PathLike[str]
Figures = dict[str, Any]


def open_any_model(run: AnyPath | None, overrides: Sequence[str], parts: Parts | None) -> "Opened[AnyEngine]":
    """Open a run folder, a weights file or an ONNX file. None opens the newest run."""
    from frcnn.inference import opening

    return opening.open_model(optional_path(run), overrides, parts)


def opener_and_inputs(
    open_it: Callable[[], "Opened[SomeEngine]"],
    overrides: Sequence[str],
    data: Data | None,
    progress: Progress,
) -> tuple[Callable[[], "Trained[SomeEngine]"], list[str]]:
    """Return a function that opens the model with its data, and strings that identify the call's inputs.

    The strings are the overrides and a checksum of `data`. Calls with other inputs write to other folders.
    """
    from frcnn.data.splits.checksums import record_checksum
    from frcnn.inference.trained import with_data

    opened = cache(lambda: with_data(open_it(), data, progress))
    if data is None:
        return opened, [*overrides]
    checksums = [record_checksum(record) for record in opened().dataset.splits["val"].records]
    return opened, [*overrides, f"data={zlib.crc32(ascii(checksums).encode()):08x}"]


def json_writer(json: AnyPath | None, call: Outputs) -> Callable[[Figures], None]:
    """Check now that the `--json` file may be written, and return a function that writes it later."""
    if json is None:
        return lambda figures: None
    outputs = Outputs(f"{call.command} --json", call.inputs)
    file = outputs.claim_file(as_path(json), "--json")
    return lambda figures: outputs.write_json(file, figures)


def within_memory_for(split: "Split") -> AbstractContextManager[None]:
    """Return a context that turns running out of memory into an error that mentions the largest image."""
    from frcnn.inference.memory import within_memory

    largest = max(split.records, key=lambda record: record.height * record.width)
    return within_memory(
        f"the images, of which the largest is {largest.path or largest.id}, {largest.width}×{largest.height}"
    )


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else as_path(path)
