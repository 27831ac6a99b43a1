"""The public function that exports a trained model."""

import logging
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, optional_path
from frcnn.config.layers import parse_overrides
from frcnn.data.samples import Data
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.utils.shell import command_line
from frcnn.weights.run_folder import find_weights

if TYPE_CHECKING:
    from frcnn.export.processing import InputForm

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
    """Write the whole detector as an ONNX file, after checking it against PyTorch. Return the file's path.

    Args:
        run: A run folder, a weights file, or None for the newest run in runs/.
        *overrides: Settings to build into the file, as "key=value" strings.
        batched: Make the model take a batch of images of one size, instead of a single image.
        size: The only image size that the model takes, as `(width, height)` or "640x480". Fixed shapes suit
            a GPU, and are slower on a CPU.
        precision: "fp32", which is the default, "fp16" or "int8".
        out: The file to write. The default is model.onnx beside the weights. If the name ends in
            .safetensors, a copy of the weights is written instead, without any private data.
        data: The data that the run was trained on, if it was given from Python.
        parts: The custom parts that the model was trained with, if it had any.
        progress: A function that is called with `(task, done, total, detail)` as the work advances.

    Example:
        file = frcnn.export("runs/NAME", size=(640, 480), precision="fp16")
    """
    weights, file = find_weights(optional_path(run)), optional_path(out)
    outputs = Outputs("export", [weights])
    if file and file.suffix.lower() == ".safetensors":
        if overrides or batched or size or precision:
            raise UserError(
                f"{file} would be a plain copy of the weights, which takes no other options or settings. "
                "Remove them, or give --out a name that ends in .onnx."
            )
        return _copy_weights(weights, file, outputs)
    if not all(map(find_spec, EXPORT_PACKAGES)):
        command = command_line(["pip", "install", *EXPORT_PACKAGES])
        raise UserError(f"Export needs the packages of the 'export' extra. Install them with: {command}")

    from frcnn.export.exporter import export_onnx
    from frcnn.export.processing import InputForm
    from frcnn.inference.opening import open_weights
    from frcnn.weights.exported import is_export, note_source

    form, precision = InputForm(batched, _height_and_width(size)), _precision(precision, overrides)
    file = file or _default_name(weights, form, precision)
    if file.is_dir() or (file.suffix != ".onnx" and not outputs.may_write(file)):
        raise UserError(
            f"{file} already exists and is not an ONNX file. Give --out a name such as model.onnx."
        )
    # An older export at this path is renamed, so that programs that load the path get the new model.
    is_other_export = not outputs.may_write(file) and is_export(file)
    if not is_other_export:
        file = outputs.claim_default(file) if out is None else outputs.claim_file(file, "--out")

    settings = [word for word in overrides if "precision" not in parse_overrides([word])]
    opened = open_weights(optional_path(run), [*settings, "device=cpu"], parts)
    exported = export_onnx(opened, form, precision, data, progress)
    if is_other_export:
        outputs.set_aside(file)
    outputs.write(file, exported.content)
    if file.is_file():
        note_source(file, weights, opened.engine.config.data)
    log.info("%s", exported.report)
    log.info("The model (%.1f MB) is in %s", len(exported.content) / 1e6, file)
    return file


def _copy_weights(weights: Path, file: Path, outputs: Outputs) -> Path:
    """Write a copy of the weights that holds only what is safe to share."""
    from frcnn.weights.file import shareable_copy

    if file.exists() and file.samefile(weights):
        raise UserError(f"{file} is the file that would be copied. Give --out another name.")
    file = outputs.claim_file(file, "--out")
    outputs.write(file, shareable_copy(weights))
    log.info("A copy of the weights with no images, labels, file names or paths is in %s", file)
    return file


def _height_and_width(size: str | Sequence[int] | None) -> tuple[int, int] | None:
    """Return the height and the width in a `size` that gives the width first. One number means a square."""
    if size is None:
        return None
    words = re.split(r"\s*[xX×,*]\s*", size.strip()) if isinstance(size, str) else list(map(str, size))
    if len(words) not in (1, 2) or not all(word.isdecimal() and 1 <= int(word) <= MAX_SIDE for word in words):
        raise UserError(f"--size must be a width and a height up to {MAX_SIDE}, such as 640x480, not {size}.")
    return int(words[-1]), int(words[0])


def _precision(option: str | None, overrides: Sequence[str]) -> str:
    """Return the precision to export in. The override `precision=int8` means the same as the option."""
    asked = (option, parse_overrides(overrides).get("precision"))
    names = sorted({str(each) for each in asked if each not in (None, "auto")})
    if len(names) > 1 or not set(names) <= set(PRECISIONS):
        raise UserError(f"--precision must be one of {', '.join(PRECISIONS)}, not {' and '.join(names)}.")
    return names[0] if names else "fp32"


def _default_name(weights: Path, form: "InputForm", precision: str) -> Path:
    """Return a path beside the weights, such as model.onnx or model-640x480-batched-int8.onnx."""
    size = [f"{form.size[1]}x{form.size[0]}"] if form.size else []
    words = [weights.stem, *size, *["batched"] * form.batched, *[precision] * (precision != "fp32")]
    return weights.with_name("-".join(words) + ".onnx")
