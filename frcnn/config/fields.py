"""The building blocks of the schema."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return re.split(r"\s*,\s*", value)
    return value if isinstance(value, list | tuple) else [value]


def _with_forward_slashes(value: Any) -> Any:
    return value.replace("\\", "/") if isinstance(value, str) else value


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
