"""What an ONNX file says of the weights that it was made from.

The file is made to be given away. So it names no path and no image, and knows the training images by hashes
alone. The weights themselves say more, and are asked where they can be found.
"""

import hashlib
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.config import override_config
from frcnn.config.data import DataSection
from frcnn.data.splits.signatures import without_thumbnails
from frcnn.utils.atomic import write_atomically
from frcnn.utils.errors import UserError
from frcnn.weights.file import WeightsInfo, from_metadata, read_weights, to_metadata

if TYPE_CHECKING:
    import onnx

PATH_KEYS = ("data.root", "model.pretrained_file", "train.init_from")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def is_export(file: Path) -> bool:
    """Whether frcnn made this model, by the metadata at its end."""
    return not file.is_symlink() and b"\n\x0ccategory_ids\x12" in file.read_bytes()[-1 << 20 :]


def export_metadata(weights: Path, info: WeightsInfo, precision: str) -> dict[str, str]:
    """`info` has the config that was exported."""
    history = info.history._replace(
        trained=without_thumbnails(info.history.trained), held_out=without_thumbnails(info.history.held_out)
    )
    held_out = {
        f"#{number}" if name else key: ("", checksum)
        for number, (key, (name, checksum)) in enumerate(info.held_out.items())
    }
    config = override_config(info.config, [*(f"{key}=null" for key in PATH_KEYS), "runtime=auto"])
    metadata = to_metadata(info._replace(config=config, history=history, held_out=held_out, parts={}))
    last = {key: metadata.pop(key) for key in ("classes", "category_ids")}
    return metadata | {"precision": precision, "weights_sha256": _hash(weights)} | last


def note_source(file: Path, weights: Path, data: DataSection) -> None:
    """A hidden file beside the export says where its weights and its data are on this machine."""
    places = {"weights": str(weights.resolve()), "data": data.resolved().model_dump(mode="json")["root"]}
    write_atomically(_note(file), json.dumps(places))


def read_export(file: Path) -> tuple[WeightsInfo, "onnx.ModelProto", str]:
    """What is known of its weights, the graph, and its precision."""
    if not find_spec("onnx"):
        raise UserError(f"Opening {file} needs the 'export' extra. Run: pip install onnx onnxruntime")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_from_string(file.read_bytes())
    except DecodeError as error:
        raise UserError(f"{file} is damaged, or is no ONNX file. Export it again.") from error
    metadata = {each.key: each.value for each in graph.metadata_props}
    if "weights_sha256" not in metadata:
        cause = "does not hold its settings" if "category_ids" in metadata else "was not written by frcnn"
        raise UserError(f"{file} {cause}. Write one with: frcnn export RUN")
    info = from_metadata(metadata, file)
    noted, root = _read_note(file)
    candidates = filter(os.path.isfile, [*noted, *sorted(file.parent.glob("*.safetensors"))])
    if weights := next((each for each in candidates if _hash(each) == metadata["weights_sha256"]), None):
        whole = read_weights(weights)[0]
        data = info.config.data.model_copy(update={"root": root or whole.config.data.root})
        config = info.config.model_copy(update={"data": data})
        info = info._replace(config=config, history=whole.history, held_out=whole.held_out)
    return info, graph, metadata["precision"]


def _read_note(file: Path) -> tuple[list[Path], tuple[Path, ...] | Path | None]:
    try:
        places = json.loads(_note(file).read_bytes())
        return [Path(places["weights"])], DataSection(root=places["data"]).root
    except (OSError, ValueError, KeyError, TypeError):
        return [], None


def _note(file: Path) -> Path:
    return file.with_name(f".{file.name}.source")


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
