"""Exporting a run."""

import logging
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, optional_path
from frcnn.data.samples import Data
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import find_weights

if TYPE_CHECKING:
    from frcnn.export.frame import Form

log = logging.getLogger(__name__)
EXPORT_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
PRECISIONS = ("fp32", "fp16", "int8")
MAX_SIDE = 16384


def export(
    run: AnyPath | None = None,
    *overrides: str,
    batched: bool = False,
    size: str | Sequence[int] | None = None,
    precision: str | None = None,
    out: AnyPath | None = None,
    data: Data | None = None,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Write the whole detector as ONNX, once it agrees with PyTorch, and return the file's path.

    `size` is the one width and height that it takes. `precision` is fp32, fp16 or int8.
    """
    if not all(map(find_spec, EXPORT_PACKAGES)):
        packages = " ".join(EXPORT_PACKAGES)
        raise UserError(f"Export needs the 'export' extra. Install it with: pip install {packages}")

    from frcnn.export.exporter import export_onnx
    from frcnn.export.frame import Form
    from frcnn.export.measuring import precision_table
    from frcnn.inference.opening import open_weights
    from frcnn.weights.exported import is_export, note_source

    weights, form = find_weights(optional_path(run)), Form(batched, _height_and_width(size))
    precision, settings = _precision(precision, overrides)
    outputs, file = Outputs("export", [weights]), optional_path(out) or _usual_name(weights, form, precision)
    if file.is_dir() or (file.suffix != ".onnx" and not outputs.may_write(file)):
        raise UserError(f"--out takes a name such as model.onnx, and {file} is something else.")
    if not (earlier := not outputs.may_write(file) and is_export(file)):
        file = outputs.claim_default(file) if out is None else outputs.claim_file(file, "--out")

    opened = open_weights(optional_path(run), [*settings, "device=cpu"], parts)
    exported = export_onnx(opened, form, precision, data, progress)
    if earlier:  # so that no program goes on loading it
        outputs.set_aside(file)
    outputs.write(file, exported.content)
    if file.is_file():
        note_source(file, weights, opened.engine.config.data)
    log.info("%s", exported.agreement)
    if exported.measured:
        log.info("%s", precision_table(exported.measured, exported.measured_on))
    log.info("The model is %s, of %.1f MB.", file, len(exported.content) / 1e6)
    return file


def _height_and_width(size: str | Sequence[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    words = re.split(r"\s*[xX×,*]\s*", size.strip()) if isinstance(size, str) else list(map(str, size))
    if len(words) not in (1, 2) or not all(word.isdecimal() and 1 <= int(word) <= MAX_SIDE for word in words):
        raise UserError(f"--size is a width and a height up to {MAX_SIDE}, such as 640x480, not {size}.")
    return int(words[-1]), int(words[0])


def _precision(given: str | None, overrides: Sequence[str]) -> tuple[str, list[str]]:
    """`precision=int8` means the same as the option. Returns the other overrides too."""
    typed = [word for word in overrides if word.partition("=")[0].strip() == "precision"]
    asked = {word.partition("=")[2].strip() for word in typed} - {"auto"} | ({given} if given else set())
    if len(asked) > 1 or not asked <= set(PRECISIONS):
        raise UserError(f"--precision is one of {', '.join(PRECISIONS)}, not {' and '.join(sorted(asked))}.")
    return min(asked, default="fp32"), [word for word in overrides if word not in typed]


def _usual_name(weights: Path, form: "Form", precision: str) -> Path:
    """model.onnx, or as in model-640x480-batched-int8.onnx."""
    size = [f"{form.size[1]}x{form.size[0]}"] if form.size else []
    words = [weights.stem, *size, *["batched"] * form.batched, *[precision] * (precision != "fp32")]
    return weights.with_name("-".join(words) + ".onnx")
