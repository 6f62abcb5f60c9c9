"""What all sections of the config share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from reweigh.experts.errors import UsageError

SECONDS_PER = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}


def parse_duration(text: object) -> float:
    """Return the seconds in a duration such as `250ms` or `90d`. Only zero needs no unit."""
    if str(text) == "0":
        return 0.0
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(ms|s|m|h|d)", str(text).strip())
    if not match:
        raise UsageError(f"{text!r} is not a duration; write a number and a unit, such as 250ms, 30s, 15m, 12h or 90d")
    return float(match[1]) * SECONDS_PER[match[2]]


Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema({"type": "string", "format": "duration"})]
"""Written with a unit, held in seconds."""


def _check_field_name(name: str) -> str:
    """Other names may begin with @, as `@timestamp` does."""
    if re.fullmatch(r"@(headers?\.?|headers\..*|key\.)", name):
        raise ValueError('write "@key" for the record\'s key, or "@header.NAME" for one of its headers')
    return name


FieldName = Annotated[str, Field(max_length=1000), AfterValidator(_check_field_name)]
"""A dotted path into a record's value, `@key` or `@header.NAME`."""


class ConfigSection(BaseModel):
    """A table of the config. The docstring under each field is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
        hide_input_in_errors=True,
    )
