"""Exporting a run."""

import logging
from importlib.util import find_spec
from pathlib import Path

from frcnn.api.common import (
    AnyPath,
    open_model,
    optional_path,
)
from frcnn.errors import UserError
from frcnn.models.parts import Parts
from frcnn.outputs import Outputs, set_aside
from frcnn.progress import Progress, silent
from frcnn.run_folder import find_weights

log = logging.getLogger(__name__)
EXPORT_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def export(
    run: AnyPath | None = None,
    *overrides: str,
    out: AnyPath | None = None,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Write the whole detector as ONNX, once it agrees with PyTorch, and return the file's path."""
    if not all(map(find_spec, EXPORT_PACKAGES)):
        packages = " ".join(EXPORT_PACKAGES)
        raise UserError(f"Export needs the 'export' extra. Install it with: pip install {packages}")

    from frcnn.export.graph import export_onnx, is_export

    weights = find_weights(optional_path(run))
    outputs, file = Outputs("export", [weights]), optional_path(out) or weights.with_suffix(".onnx")
    if file.is_dir() or (file.suffix != ".onnx" and not outputs.may_write(file)):
        raise UserError(f"--out takes a name such as model.onnx, and {file} is something else.")
    if not (earlier := not outputs.may_write(file) and is_export(file)):
        file = outputs.claim_default(file) if out is None else outputs.claim_file(file, "--out")

    opened = open_model(run, [*overrides, "device=cpu", "precision=fp32"], parts)
    log.info("Exporting, which takes about a minute.")
    model, agreement = export_onnx(opened, progress)
    if earlier:  # so that no program goes on loading it
        set_aside(file)
    outputs.write(file, model)
    log.info("%s\nThe model is %s", agreement, file)
    return file
