"""The metadata of an exported ONNX file, which holds the same shareable fields as a weights file."""

import hashlib
import json
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.config.data import DataSection
from frcnn.data.discovery.cache import cache_folder
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.weights.file import read_weights
from frcnn.weights.metadata import WeightsInfo, from_metadata, to_metadata

if TYPE_CHECKING:
    import onnx


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def is_export(file: Path) -> bool:
    """Return whether frcnn exported this file, judging by the metadata at the file's end."""
    return not file.is_symlink() and b"\n\x0ccategory_ids\x12" in file.read_bytes()[-1 << 20 :]


def export_metadata(weights: Path, info: WeightsInfo, precision: str) -> dict[str, str]:
    """Return the metadata for an export of `weights`. `info` must have the config that was exported."""
    metadata = to_metadata(info._replace(config=info.config.model_copy(update={"runtime": "auto"}), parts={}))
    last = {key: metadata.pop(key) for key in ("classes", "category_ids")}  # `is_export` looks at the end.
    return metadata | {"precision": precision, "weights_sha256": _hash(weights)} | last


def note_source(file: Path, weights: Path, data: DataSection) -> None:
    """Record in the user's cache where an export's weights and data are, so that `eval` can find them."""
    places = {"weights": str(weights.resolve()), "data": data.resolved().model_dump(mode="json")["root"]}
    _old_note(file).unlink(missing_ok=True)
    with suppress(OSError):  # Without the note, `eval` asks for data.root.
        _note(file).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_note(file), json.dumps(places))


def read_export(file: Path) -> tuple[WeightsInfo, "onnx.ModelProto", str]:
    """Return the description, the graph and the precision of an exported model.

    If the weights that it was exported from are found on this machine, they say where the data is.
    """
    if not find_spec("onnx"):
        raise UserError(f"Opening {file} needs the 'export' extra. Run: pip install onnx onnxruntime")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_from_string(file.read_bytes())
    except DecodeError as error:
        raise UserError(f"{file} is damaged, or is not an ONNX file. Export it again.") from error
    metadata = {each.key: each.value for each in graph.metadata_props}
    if "weights_sha256" not in metadata:
        cause = "does not hold its settings" if "category_ids" in metadata else "was not written by frcnn"
        raise UserError(f"{file} {cause}. Export the model with: frcnn export RUN")
    info = from_metadata(metadata, file)
    if info.history_file == file:  # Format 2 holds only hashes of the images, which cannot rule a leak out.
        info = info._replace(history_file=None)
    noted, root = _read_note(file)
    candidates = filter(os.path.isfile, [*noted, *sorted(file.parent.glob("*.safetensors"))])
    if weights := next((each for each in candidates if _hash(each) == metadata["weights_sha256"]), None):
        source = read_weights(weights)[0]
        data = source.config.data.model_copy(update={"root": root or source.config.data.root})
        info = info._replace(
            config=info.config.model_copy(update={"data": data}), history_file=source.history_file
        )
    return info, graph, metadata["precision"]


def _read_note(file: Path) -> tuple[list[Path], tuple[Path, ...] | Path | None]:
    """Return the noted weights, as a list of at most one path, and the noted `data.root`."""
    for note in (_note(file), _old_note(file)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            places = json.loads(note.read_bytes())
            return [Path(places["weights"])], DataSection(root=places["data"]).root
    return [], None


def _note(file: Path) -> Path:
    return cache_folder() / "exports" / f"{hashlib.sha256(bytes(file.resolve())).hexdigest()[:16]}.json"


def _old_note(file: Path) -> Path:
    """Return the hidden file beside an export in which format 2 kept the note."""
    return file.with_name(f".{file.name}.source")


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
