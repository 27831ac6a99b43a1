"""The base class and the value types that the sections of the config are built from."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        """Read `null` as empty, for a whole section and for a list or mapping whose default is empty."""
        if not isinstance(value, dict):
            return {} if value is None else value
        empty = {key: field.default for key, field in cls.model_fields.items() if field.default in ((), {})}
        return {key: empty.get(key) if each is None else each for key, each in value.items()}


def _as_list(value: Any) -> Any:
    """Accept `1, 2` and a single value where a list is expected."""
    if isinstance(value, str):
        return re.split(r"\s*,\s*", value)
    return value if isinstance(value, list | tuple) else [value]


def _with_forward_slashes(value: Any) -> Any:
    return value.replace("\\", "/") if isinstance(value, str) else value


Task = Literal["boxes", "masks", "rotated"]
Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Some = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(_as_list)]
Pair = Annotated[tuple[Positive, Positive], BeforeValidator(_as_list)]
BoxWeights = Annotated[tuple[Positive, Positive, Positive, Positive], BeforeValidator(_as_list)]
SplitName = Annotated[str, Field(min_length=1), BeforeValidator(_with_forward_slashes)]
UserPath = Annotated[Path, BeforeValidator(_with_forward_slashes), AfterValidator(Path.expanduser)]
