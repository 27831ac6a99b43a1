"""What weights remember of the images that they, and the weights they began from, trained on."""

import base64
import json
import zlib
from typing import NamedTuple

import numpy as np

from frcnn.data.splits.signatures import NO_SIGNATURES, SIGNATURE


class History(NamedTuple):
    trained: np.ndarray = NO_SIGNATURES
    held_out: np.ndarray = NO_SIGNATURES  # by the last run
    split: str = ""  # the name of the last run's training split
    replaced: str = ""  # the name of a validation split that leaked so much that a holdout took its place
    complete: bool = True  # False when some training images are not known

    def extended(self, trained: np.ndarray) -> "History":
        rows = dict.fromkeys(row.tobytes() for part in (self.trained, trained) for row in part)
        return self._replace(trained=np.frombuffer(b"".join(rows), SIGNATURE))

    def to_json(self) -> str:
        packed = (base64.b64encode(zlib.compress(part.tobytes())).decode() for part in self[:2])
        return json.dumps(dict(zip(self._fields, [*packed, *self[2:]], strict=True)))

    @classmethod
    def from_json(cls, text: str) -> "History":
        fields = json.loads(text)
        for key in ("trained", "held_out"):
            fields[key] = np.frombuffer(zlib.decompress(base64.b64decode(fields[key])), SIGNATURE)
        return cls(**fields)


UNTRAINED, UNKNOWN = History(), History(complete=False)
