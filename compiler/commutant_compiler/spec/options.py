"""Mappings of a spec as pydantic models, and their validation errors as `SpecError`."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, StrictStr, ValidationError
from pydantic_core import ErrorDetails

from commutant_compiler.errors import SpecError
from commutant_compiler.spec.document import SpecPath
from commutant_compiler.spec.limits import MAX_CHANNELS
from commutant_compiler.spec.messages import format_names, suggest_name


def allow_single_item(item: Any) -> BeforeValidator:
    """Return a validator that wraps a single item in a list."""
    return BeforeValidator(
        lambda value: value if isinstance(value, list) else [value], json_schema_input_type=item | list[item]
    )


Channels = Annotated[StrictInt, Field(ge=1, le=MAX_CHANNELS)]
Position = Annotated[StrictInt, Field(ge=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Names = Annotated[tuple[StrictStr, ...], allow_single_item(StrictStr)]

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "finite_number": "a finite number",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": "a list",
    "model_type": "a mapping",
    "string_type": "text",
    "too_long": "a list of at most {max_length} entries",
    "too_short": "non-empty",
    "tuple_type": "a list",
    "greater_than": "more than {gt:,}",
    "greater_than_equal": "at least {ge:,}",
    "less_than": "less than {lt:,}",
    "less_than_equal": "at most {le:,}",
    "literal_error": "{expected}",
}


class Options(BaseModel):
    """A mapping with known keys. Nested mappings are read by their own class, for their own errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def list_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def read(cls, data: Any, spec_path: SpecPath, subject: str) -> Self:
        """Validate `data`. `subject` names it in error messages."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # A misspelled key is reported as both unknown and missing; prefer the former.
            details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        with spec_path.at(*_iter_path_keys(data, details["loc"])).attach_location():
            raise cls._create_error(details, subject)

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        known, (before, colon, after) = cls.list_keys(), key.partition(":")
        if colon and before in known:
            return f"Put a space after the colon, as in `{before}: {after}`."
        return suggest_name(key, known, "Its keys are") if known else "It takes no options."

    @classmethod
    def _create_error(cls, details: ErrorDetails, subject: str) -> SpecError:
        kind, actual, context = details["type"], details["input"], details.get("ctx", {})
        key = details["loc"][0] if details["loc"] else None
        if kind in ("extra_forbidden", "invalid_key"):
            return SpecError(f"unknown key {key!r} in {subject}", cls._suggest_key(str(key)))
        fields = dict(zip(cls.list_keys(), cls.model_fields.values(), strict=True))
        overview = f"Its keys are {format_names(fields)}." if fields else "It takes no options."
        help_text = fields[str(key)].description if key else overview
        if kind == "missing":
            return SpecError(f"{subject} needs {key!r}", f"Add it. {help_text}")
        field_name = f"{key!r} in {subject}" if key else subject
        if len(details["loc"]) > 1 and details["loc"][1:] != (0,):
            field_name = f"each {'name' if details['loc'][-1] == '[key]' else 'entry'} of {field_name}"
        remedy = f"Change the value. {help_text}"
        expected = _EXPECTED[kind].format(**context) if kind in _EXPECTED else f"valid ({details['msg']})"
        if kind == "literal_error":
            remedy = suggest_name(actual, re.findall("'(.*?)'", context["expected"]))
        elif kind == "string_type" and not isinstance(actual, list | dict | None):
            remedy = "Put it in quotes."
        description = "empty" if actual is None else reprlib.repr(actual)
        return SpecError(f"{field_name} must be {expected}, but is {description}", remedy)


def _iter_path_keys(data: Any, path: tuple[int | str, ...]) -> Iterator[int | str]:
    """Yield the prefix of pydantic's error `path` that exists in `data`, without union member names."""
    for key in path:
        if isinstance(data, dict) and key != "[key]":
            data = data.get(key)
        elif isinstance(data, list | tuple) and isinstance(key, int) and key < len(data):
            data = data[key]
        else:
            return
        yield key


class EntryOptions(Options):
    """The options of one kind of entry in a list of layers."""

    kind: ClassVar[str]
    shorthand: ClassVar[str | None] = None  # `kind: value` stands for `kind: {shorthand: value}`

    @classmethod
    def read_entry(cls, data: Any, spec_path: SpecPath) -> Self:
        if data is None:
            data = {}
        elif cls.shorthand and not isinstance(data, dict):
            data = {cls.shorthand: data}
        elif "channels" in cls.list_keys() and type(data) is int:
            raise spec_path.error(
                f"{cls.kind!r} is given a number with no key", f"Write `{cls.kind}: {{channels: {data}}}`."
            )
        return cls.read(data, spec_path, repr(cls.kind))
